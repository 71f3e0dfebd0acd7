# Writes answers.csv from genes.csv, which this script also simulates. Run with limma 3.54.
library(limma)
set.seed(1)
arm <- factor(rep(c("a", "b", "c"), each = 3))
level <- runif(40, 2, 12)
y <- level + matrix(rnorm(360), 40) * sqrt(3 / rchisq(40, 3)) * (0.2 + 2 / level)
y[1:6, arm == "b"] <- y[1:6, arm == "b"] + 3
y[cbind(c(7, 8, 8), c(1, 4, 9))] <- NA
y <- round(y, 2)
w <- matrix(sample(1:4, 360, TRUE), 40)
dimnames(y) <- list(paste0("g", 1:40), paste0("s", 1:9))
colnames(w) <- paste0("w", 1:9)
write.csv(cbind(y, w), "genes.csv", quote = FALSE, na = "")

# Group means are uncorrelated under any weights, so that limma's contrasts are exact.
design <- model.matrix(~ 0 + arm)
contrasts <- cbind(c(-1, 1, 0), c(-1, 0, 1))
test <- function(rows, weights, trend, coef) {
  fit <- contrasts.fit(lmFit(y[rows, ], design, weights = weights), contrasts)
  table <- topTable(eBayes(fit, trend = trend), coef, Inf, sort.by = "none")
  table[match(rownames(y), rownames(table)), ]
}
cases <- list(
  plain = test(1:40, NULL, FALSE, 1)[c("t", "adj.P.Val", "AveExpr")],
  trend = test(1:40, NULL, TRUE, 1)[c("t", "adj.P.Val")],
  weighted = test(1:40, w, TRUE, 2)[c("t", "adj.P.Val")],
  few = test(1:12, NULL, TRUE, 1)[c("t", "adj.P.Val")],
  joint = test(-(7:8), NULL, TRUE, 1:2)[c("F", "adj.P.Val")]
)
write.csv(signif(do.call(cbind, cases), 9), "answers.csv", quote = FALSE, row.names = FALSE, na = "")

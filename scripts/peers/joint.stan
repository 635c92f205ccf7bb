// The paper's model and priors, non-centred and vectorised.
data {
  int N; int M; int Q; int P; int spline;
  array[M] int subject; vector[M] marker; matrix[M, Q] design;
  array[N] int outcome; matrix[N, P] covariates; vector[Q] coefficient_prior_sd; real prior_sd;
}
parameters {
  vector[Q] beta; cov_matrix[Q] Sigma; real mu; real<lower=0> precision;
  matrix[N, Q] b; vector[N] u;
  real at_mean; vector[Q] on_own; vector[1 + spline] on_variance; vector[P] on_covariates;
}
transformed parameters {
  real psi = inv_sqrt(precision);
  real intercept = at_mean - dot_product(on_own, beta);
}
model {
  matrix[N, Q] deviation = b * cholesky_decompose(Sigma)';
  vector[N] sigma = exp(0.5 * (mu + psi * u));
  vector[N] s = square(sigma);
  vector[N] linear = at_mean + deviation * on_own + on_variance[1] * s;
  vector[M] fitted = design * beta + deviation[subject, 1];
  for (term in 2:Q) fitted += design[, term] .* deviation[subject, term];
  if (spline) linear += covariates * on_covariates + on_variance[2] * (fdim(s, 1) ^ 3 - 2 * fdim(s, 3) ^ 3 + fdim(s, 5) ^ 3);
  beta ~ normal(0, sqrt(1000)); Sigma ~ inv_wishart(3, 0.1 * identity_matrix(Q));
  mu ~ normal(0, 10); precision ~ gamma(0.01, 0.01);
  target += normal_lpdf(intercept | 0, 10);
  on_own ~ normal(0, coefficient_prior_sd); on_variance ~ normal(0, prior_sd); on_covariates ~ normal(0, prior_sd);
  to_vector(b) ~ std_normal(); u ~ std_normal();
  marker ~ normal(fitted, sigma[subject]);
  outcome ~ bernoulli_logit(linear);
}

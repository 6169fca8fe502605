data {
  int N, K, G;
  matrix[N, K] x;
  array[N] int group, y;
}
parameters {
  vector[K] w;
  real intercept;
  real<lower=0> scale;
  vector[G] z;
}
model {
  w ~ std_normal();
  intercept ~ normal(0, 2);
  scale ~ std_normal();
  z ~ std_normal();
  y ~ bernoulli_logit_glm(x, (intercept + scale * z)[group], w);
}

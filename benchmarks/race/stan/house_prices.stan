data {
  int N, K, C, n_zipcode;
  real centre, unit;
  matrix[N, K + C] x;  // the features, then the smooth shapes
  vector[C] roughness;
  array[N] int zipcode;
  vector[n_zipcode] zipcode_centring;
  vector[N] y;
}
parameters {
  real intercept;
  vector[K] beta;
  vector[C] curves;
  real<lower=0> zipcode_scale, sigma;
  vector[n_zipcode] zipcode_raw;
}
model {
  vector[n_zipcode] effect = pow(zipcode_scale, 1 - zipcode_centring) .* zipcode_raw;
  intercept ~ normal(centre, 2.5 * unit);
  beta ~ normal(0, unit);
  curves ~ normal(0, roughness);
  zipcode_scale ~ lognormal(log(0.3 * unit), 1);
  zipcode_raw ~ normal(0, pow(zipcode_scale, zipcode_centring));
  sigma ~ normal(0, unit);
  y ~ normal_id_glm(x, (intercept + effect)[zipcode], append_row(beta, curves), sigma);
}

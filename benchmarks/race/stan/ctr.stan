data {
  int N, K, C, n_Month, n_OperatingSystems, n_Browser, n_Region, n_TrafficType, n_VisitorType;
  real centre, unit;
  matrix[N, K + C] x;  // the features, then the smooth shapes
  vector[C] roughness;
  array[N] int Month, OperatingSystems, Browser, Region, TrafficType, VisitorType, y;
  real Month_scale, OperatingSystems_scale, Browser_scale, Region_scale, TrafficType_scale, VisitorType_scale;
}
parameters {
  real intercept;
  vector[K] beta;
  vector[C] curves;
  vector[n_Month] Month_effect;
  vector[n_OperatingSystems] OperatingSystems_effect;
  vector[n_Browser] Browser_effect;
  vector[n_Region] Region_effect;
  vector[n_TrafficType] TrafficType_effect;
  vector[n_VisitorType] VisitorType_effect;
}
model {
  vector[N] effects = (intercept + Month_effect)[Month] + OperatingSystems_effect[OperatingSystems]
                      + Browser_effect[Browser] + Region_effect[Region] + TrafficType_effect[TrafficType]
                      + VisitorType_effect[VisitorType];
  intercept ~ normal(centre, 2.5 * unit);
  beta ~ normal(0, unit);
  curves ~ normal(0, roughness);
  Month_effect ~ normal(0, Month_scale);
  OperatingSystems_effect ~ normal(0, OperatingSystems_scale);
  Browser_effect ~ normal(0, Browser_scale);
  Region_effect ~ normal(0, Region_scale);
  TrafficType_effect ~ normal(0, TrafficType_scale);
  VisitorType_effect ~ normal(0, VisitorType_scale);
  y ~ bernoulli_logit_glm(x, effects, append_row(beta, curves));
}

# The settings of `ehrpipe demo`, which simulates its hospital in MIMIC-IV's layout.
# The model is the default one.
preset: mimic-iv
source:
  events:
    labs: null  # the simulator writes none
task:
  name: demo
  outcomes:
    death: death
    kidney_failure: {prefixes: [DX//ICD10//N17]}
    pneumonia: {prefixes: [DX//ICD10//J18]}
  horizons_days: 365

# The settings of `ehrpipe demo`, which simulates its cohort in MIMIC-IV's layout.
preset: mimic-iv
source:
  events:
    labs: null  # the simulator writes none
task: mortality
model:
  max_length: 128
training:
  epochs: 4

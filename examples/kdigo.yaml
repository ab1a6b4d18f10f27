# Acute kidney injury by KDIGO's creatinine criteria, predicted every 6 hours through each stay of
# the MIMIC-IV demo, or of MIMIC-IV itself.
#
#   ehrpipe run FOLDER --config examples/kdigo.yaml --out OUT
#
# Item 50912 is creatinine in blood. The criteria on urine output and dialysis are left out.
preset: mimic-iv
task:
  name: kdigo
  landmarks: {every: 6h}
  outcomes:
    kidney_injury: {any: [up_in_48_hours, up_in_7_days], once_per: stay, until: discharge}
    up_in_48_hours:
      {codes: LAB//50912, unit: mg/dL, rises_by: 0.3, within_days: 48h, once_per: stay, until: discharge}
    up_in_7_days:
      {codes: LAB//50912, unit: mg/dL, rises_times: 1.5, within_days: 7, once_per: stay, until: discharge}
  horizons_days: [12h, 1, 2]

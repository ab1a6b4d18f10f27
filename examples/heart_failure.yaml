# A task file: the first diagnosis of heart failure, for data read with the mimic-iv preset.
#
#   ehrpipe run DATA --task examples/heart_failure.yaml --out OUT
outcome:
  prefixes: [DX//ICD9//428, DX//ICD10//I50]
horizons_days: [90, 365]
gap_days: 7
eligibility:
  min_age: 40

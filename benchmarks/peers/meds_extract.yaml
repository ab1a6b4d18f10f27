# The same five tables and codes as ehrpipe's mimic-iv preset. With no `sources`, nothing is fetched.
etl:
  dataset_name: simulated
  raw_dataset_version: "1"
  split_fracs: {train: 0.7, tuning: 0.15, held_out: 0.15}

hosp/patients:
  sex:
    code: f"GENDER//{$gender}"
    time: null
  age: # meds-torch-data needs a numeric_value column
    code: ANCHOR_AGE
    time: null
    numeric_value: $anchor_age
  birth:
    code: MEDS_BIRTH
    time: f"{$anchor_year - $anchor_age}-01-01" as "%Y-%m-%d"
  death:
    code: MEDS_DEATH
    time: $dod as "%Y-%m-%d"

hosp/admissions:
  admission:
    code: HOSPITAL_ADMISSION
    time: $admittime as "%Y-%m-%d %H:%M:%S"
  discharge:
    code: HOSPITAL_DISCHARGE
    time: $dischtime as "%Y-%m-%d %H:%M:%S"

hosp/diagnoses_icd:
  _table:
    join:
      hosp/admissions: {key: hadm_id, cols: [dischtime]}
  diagnosis:
    code: f"DX//ICD{$icd_version}//{$icd_code}"
    time: $dischtime as "%Y-%m-%d %H:%M:%S"

hosp/procedures_icd:
  _table:
    join:
      hosp/admissions: {key: hadm_id, cols: [dischtime]}
  procedure:
    code: f"PR//ICD{$icd_version}//{$icd_code}"
    time: $dischtime as "%Y-%m-%d %H:%M:%S"

hosp/prescriptions:
  prescription:
    code: f"RX//{$drug}"
    time: $starttime as "%Y-%m-%d %H:%M:%S"

# Only the columns that the task reads, which is quicker than PyHealth's stock MIMIC-IV config.
version: "2.2"
tables:
  patients:
    file_path: hosp/patients.csv.gz
    patient_id: subject_id
    timestamp: null
    attributes: [gender, anchor_age, anchor_year, dod]
  admissions:
    file_path: hosp/admissions.csv.gz
    patient_id: subject_id
    timestamp: admittime
    attributes: [hadm_id, dischtime]
  diagnoses_icd: &billing
    file_path: hosp/diagnoses_icd.csv.gz
    patient_id: subject_id
    join:
      - {file_path: hosp/admissions.csv.gz, "on": hadm_id, how: inner, columns: [dischtime]}
    timestamp: dischtime
    attributes: [icd_code, icd_version]
  procedures_icd:
    <<: *billing
    file_path: hosp/procedures_icd.csv.gz
  prescriptions:
    file_path: hosp/prescriptions.csv.gz
    patient_id: subject_id
    timestamp: starttime
    attributes: [drug]

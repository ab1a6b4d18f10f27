# MIMIC-III 1.4.
source:
  subject_id: subject_id
  visit_id: hadm_id
  subjects:
    file: patients
    birth: dob
    sex: gender?
    death: {column: dod, midnight_is_date: true}
  visits:
    file: admissions
    start: admittime
    end: dischtime
    kind: admission_type?
    death: deathtime?
    died: {"hospital_expire_flag?": "1"}
  events:
    diagnoses:
      file: diagnoses_icd
      code: "DX//ICD9//{icd9_code}"
      ancestors: icd
      descriptions: {file: d_icd_diagnoses, code: "DX//ICD9//{icd9_code}", text: long_title}
    procedures:
      file: procedures_icd
      code: "PR//ICD9//{icd9_code}"
      ancestors: icd_procedures
      descriptions: {file: d_icd_procedures, code: "PR//ICD9//{icd9_code}", text: long_title}
    prescriptions:
      file: prescriptions
      code: "RX//{drug}"
      time: {column: startdate, midnight_is_date: true}
    labs:
      file: labevents
      code: "LAB//{itemid}"
      time: {column: charttime, delay: 12h}  # when the sample was taken
      value: [valuenum, value]
      unit: valueuom?
      descriptions: {file: d_labitems, code: "LAB//{itemid}", text: label}
  # Only about 90 days of follow-up is assured for everyone, so later deaths are censored too.
  follow_up_ends: {days_after_landmark: 90}
validation:
  max_age: 320  # subjects over 89 were given a birth date about 300 years back

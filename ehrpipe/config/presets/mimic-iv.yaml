# MIMIC-IV 2.x and 3.x. discharge_location and hospital_expire_flag give the outcome away, so they
# are never inputs.
source:
  subject_id: subject_id
  visit_id: hadm_id
  subjects:
    file: patients
    birth: {year: anchor_year, age: anchor_age}
    sex: gender?
    death: dod
  visits:
    file: admissions
    start: admittime
    end: dischtime
    kind: admission_type?
    death: deathtime?
    died: {"hospital_expire_flag?": "1"}
  events:
    # Billing codes have no time of their own: they are known at discharge. The same string can
    # be an ICD-9 and an ICD-10 code, and a diagnosis as well as a procedure.
    diagnoses:
      file: diagnoses_icd
      code: "DX//ICD{icd_version}//{icd_code}"
      ancestors: icd
      descriptions: {file: d_icd_diagnoses, code: "DX//ICD{icd_version}//{icd_code}", text: long_title}
    procedures:
      file: procedures_icd
      code: "PR//ICD{icd_version}//{icd_code}"
      ancestors: icd_procedures
      descriptions: {file: d_icd_procedures, code: "PR//ICD{icd_version}//{icd_code}", text: long_title}
    prescriptions:
      file: prescriptions
      code: "RX//{drug}"
      time: starttime
    labs:
      file: labevents
      code: "LAB//{itemid}"
      time: {column: [storetime, charttime], sampled: charttime, delay: 12h}
      value: [valuenum, value]
      unit: valueuom?
      descriptions: {file: d_labitems, code: "LAB//{itemid}", text: label}
    # The icu/ module. A row is known when it was stored. An infusion's amount and a procedure's
    # length are known only when it ends, so they are not read.
    icu_stays: {file: icustays, optional: true, code: "ICU//{first_careunit}", time: intime}
    icu_chart:
      file: chartevents
      optional: true
      code: "CHART//{itemid}"
      time: [storetime, charttime]
      value: [valuenum, value]
      unit: valueuom?
      descriptions: {file: d_items, code: "CHART//{itemid}", text: label}
    icu_inputs:
      file: inputevents
      optional: true
      code: "INPUT//{itemid}"
      time: [storetime, starttime]
      descriptions: {file: d_items, code: "INPUT//{itemid}", text: label}
    icu_outputs:
      file: outputevents
      optional: true
      code: "OUTPUT//{itemid}"
      time: [storetime, charttime]
      value: value
      unit: valueuom?
      descriptions: {file: d_items, code: "OUTPUT//{itemid}", text: label}
    icu_procedures:
      file: procedureevents
      optional: true
      code: "PR//ICU//{itemid}"
      time: [storetime, starttime]
      descriptions: {file: d_items, code: "PR//ICU//{itemid}", text: label}
  # Deaths are recorded until one year after a subject's last discharge.
  follow_up_ends: {days_after_landmark: 365}

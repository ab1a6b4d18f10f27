# The eICU Collaborative Research Database 2.0. It has no dates: times are minutes from admission
# to the unit, so each unit stay is a record of its own that starts at one invented instant.
# The queries keep every row, and run in DuckDB and in PostgreSQL.
# activeupondischarge, stop times and cancellations lie in a row's future, so they are never read.
source:
  subject_id: patientunitstayid
  visit_id: patientunitstayid
  subjects:
    # Whoever died in the unit died in hospital. A stay with no other word of how it ended is
    # followed only until it leaves the unit.
    query: &stays |
      SELECT patientunitstayid, uniquepid, hospitalid, gender, age, unittype, 2000 AS admission_year,
             admitted, discharged,
             CASE WHEN in_hospital = 'expired' THEN discharged
                  WHEN in_unit = 'expired' THEN LEAST(left_unit, discharged) END AS death,
             CASE WHEN in_hospital IN ('expired', 'alive') OR in_unit = 'expired' THEN discharged
                  ELSE LEAST(left_unit, discharged - INTERVAL '1 minute') END AS last_known
      FROM (
        SELECT *, TIMESTAMP '2000-07-01 12:00:00' AS admitted,
               LOWER(hospitaldischargestatus) AS in_hospital, LOWER(unitdischargestatus) AS in_unit,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(unitdischargeoffset AS INTEGER) * INTERVAL '1 minute' AS left_unit,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(hospitaldischargeoffset AS INTEGER) * INTERVAL '1 minute' AS discharged
        FROM patient
      ) AS stays
    birth: {year: admission_year, age: age}
    sex: gender
    death: death
    attributes: [uniquepid, hospitalid]
  # A visit lasts until the patient leaves the hospital, since many who die there leave the unit alive.
  visits: {query: *stays, start: admitted, end: discharged, kind: unittype}
  events:
    unit: {file: patient, static: true, code: "UNIT//{unittype}"}
    admitted_from:
      file: patient
      where: {unitadmitsource: {not: ""}}
      static: true
      code: "ADMITTED_FROM//{unitadmitsource}"
    weight:
      file: patient
      where: {admissionweight: {not: ""}}
      static: true
      code: BODY//weight
      value: admissionweight
    admission_diagnoses:
      query: |
        SELECT patientunitstayid, admitdxpath,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(admitdxenteredoffset AS INTEGER) * INTERVAL '1 minute' AS entered
        FROM admissiondx
      code: "ADMISSION_DX//{admitdxpath}"
      time: entered
    history:
      query: |
        SELECT patientunitstayid, pasthistorypath,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(pasthistoryenteredoffset AS INTEGER) * INTERVAL '1 minute' AS entered
        FROM pasthistory
      code: "HISTORY//{pasthistorypath}"
      time: entered
    diagnoses:
      query: |
        SELECT patientunitstayid, diagnosisstring,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(diagnosisoffset AS INTEGER) * INTERVAL '1 minute' AS entered
        FROM diagnosis
      code: "DX//{diagnosisstring}"
      time: entered
    # One cell lists a diagnosis in ICD-9 and in ICD-10, without saying which code is which.
    icd_codes:
      query: |
        SELECT patientunitstayid,
               UNNEST(STRING_TO_ARRAY(COALESCE(NULLIF(icd9code, ''), ' '), ',')) AS icd_code,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(diagnosisoffset AS INTEGER) * INTERVAL '1 minute' AS entered
        FROM diagnosis
      where: {icd_code: {not: ""}}
      code: "DX//ICD//{icd_code}"
      ancestors: icd
      time: entered
    treatments:
      query: |
        SELECT patientunitstayid, treatmentstring,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(treatmentoffset AS INTEGER) * INTERVAL '1 minute' AS entered
        FROM treatment
      code: "TREATMENT//{treatmentstring}"
      time: entered
    medications:
      query: |
        SELECT patientunitstayid, drughiclseqno, COALESCE(NULLIF(drugname, ''), '0') AS drugname,
               TIMESTAMP '2000-07-01 12:00:00' + CAST(drugorderoffset AS INTEGER) * INTERVAL '1 minute' AS ordered
        FROM medication
      code: ["RX//HICL//{drughiclseqno}", "RX//{drugname}"]
      unmapped: ["0"]
      time: ordered
    # The table holds a result as last revised, so it is known from that revision.
    labs:
      query: |
        SELECT patientunitstayid, labname, labresult, labresulttext, labmeasurenamesystem,
               TIMESTAMP '2000-07-01 12:00:00' + GREATEST(CAST(labresultoffset AS INTEGER), CAST(labresultrevisedoffset AS INTEGER)) * INTERVAL '1 minute' AS entered
        FROM lab
      code: "LAB//{labname}"
      time: entered
      value: [labresult, labresulttext]
      unit: labmeasurenamesystem
  follow_up_ends: last_known
task:
  name: death in hospital
  landmarks: {after_visit_start: [24h]}
  outcome: {event: death, until: discharge}
  horizons_days: [7, 30, 365]
splits:
  by: uniquepid
# Nothing is known after discharge, so an outcome needs `until: discharge`.
validation:
  thresholds: {follow_up_at_last_visit: {fail: 0.5}}

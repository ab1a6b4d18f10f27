# Diabetes 130-US Hospitals (UCI data set 296): readmission within 30 days of each discharge.
#
#   ehrpipe run FOLDER --config examples/diabetes130.yaml --out OUT
#
# The file has no dates. A patient's stays are put 45 days apart in the order of their IDs, whatever
# `readmitted` says, and a readmission is a code 15 days after the stay that no model sees. Stays
# that end in death or in a hospice are left out. The age is the middle of the first stay's band.
source:
  subject_id: patient_nbr
  visit_id: encounter_id
  subjects:
    query: |
      SELECT patient_nbr, 2000 AS year, arg_min(gender, encounter_id::INTEGER) AS sex,
             regexp_extract(arg_min(age, encounter_id::INTEGER), '\d+')::INTEGER + 5 AS first_age
      FROM diabetic_data GROUP BY patient_nbr
    birth: {year: year, age: first_age}
    sex: sex
  visits:
    query: &stays |
      SELECT patient_nbr, encounter_id, readmitted,
             row_number() OVER (PARTITION BY patient_nbr ORDER BY encounter_id::INTEGER) AS number,
             DATE '2000-07-01' + 45 * (number::INTEGER - 1) AS discharged, discharged + 15 AS back
      FROM diabetic_data
      WHERE discharge_disposition_id NOT IN ('11', '13', '14', '19', '20', '21')
    end: discharged
  events:
    diagnoses:
      # The file has lost the leading zeros of codes such as 038.
      query: |
        SELECT patient_nbr, encounter_id, discharge_disposition_id,
               CASE WHEN length(icd) < 3 THEN lpad(icd, 3, '0') ELSE icd END AS padded
        FROM (UNPIVOT diabetic_data ON diag_1, diag_2, diag_3 INTO NAME place VALUE icd)
        WHERE icd != '?'
      where: &went_on
        discharge_disposition_id: &left_out {not: [11, 13, 14, 19, 20, 21]}
      code: "DX//ICD9//{padded}"
      ancestors: icd
    counts:
      query: |
        SELECT patient_nbr, encounter_id, discharge_disposition_id, name, value
        FROM (UNPIVOT diabetic_data ON COLUMNS('^(num|time_in)') INTO NAME name VALUE value)
      where: *went_on
      code: "COUNT//{name}"
      value: value
    facts:
      # Admission, discharge, payer, specialty, two tests and the drugs.
      query: |
        UNPIVOT (
          SELECT COLUMNS(lambda c: c NOT SIMILAR TO '(num|time_in|diag_).*|race|gender|age|weight|readmitted'),
                 discharge_disposition_id AS went_to
          FROM diabetic_data
        ) ON COLUMNS(* EXCLUDE (patient_nbr, encounter_id, discharge_disposition_id))
        INTO NAME name VALUE value
      where: {discharge_disposition_id: *left_out, value: {not: ["?", "No", None, ""]}}
      code: "STAY//{name}//{value}"
    readmissions:
      query: *stays
      where: {readmitted: "<30"}
      input: false
      code: READMITTED//within_30_days
      time: back
  follow_up_ends: 2005-12-31  # every stay has its answer
task:
  name: readmission in 30 days
  outcome: {codes: READMITTED//within_30_days, recurrent: true}
  horizons_days: 30

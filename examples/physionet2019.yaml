# The PhysioNet/Computing in Cardiology Challenge 2019: sepsis, predicted at every hour in intensive
# care and judged as an alarm.
#
#   ehrpipe run FOLDER --config examples/physionet2019.yaml --out OUT
#
# To fit in one hospital and test in the other, add --set 'splits.held_out_where={hospital: [B]}'.
#
# FOLDER holds training_setA and training_setB, with each set's files laid end to end and the file's
# name in a first column, patient. There are no dates, so every stay starts at one invented instant.
# It is half past an hour, so that no time is a midnight and could be read as a date. The row of
# hour h holds what was measured in that hour, and is known h hours into the stay.
source:
  subject_id: patient
  visit_id: patient
  subjects:
    # SepsisLabel turns to 1 six hours before the onset. It gives the outcome, and is never an input.
    # A stay ends an hour after its last row, or at the onset if its record stops before that.
    query: &stays |
      WITH stays AS (
        SELECT patient, hospital, min(ICULOS::INTEGER) AS first_hour, max(ICULOS::INTEGER) AS last_hour,
               min(ICULOS::INTEGER) FILTER (SepsisLabel = '1') AS first_positive,
               floor(min(Age::DOUBLE))::INTEGER AS age, min(Gender) AS gender,
               min(CASE WHEN Unit1 = '1' THEN 'medical' WHEN Unit2 = '1' THEN 'surgical' END) AS unit,
               -least(min(HospAdmTime::DOUBLE), 0) AS hours_before
        FROM (SELECT 'A' AS hospital, * FROM training_setA UNION ALL SELECT 'B', * FROM training_setB)
        GROUP BY patient, hospital
      )
      SELECT patient, hospital, age, gender, unit, hours_before, 2000 AS year,
             CASE WHEN first_positive = first_hour THEN 'yes' ELSE 'no' END AS onset_unknown,
             TIMESTAMP '2000-01-01 00:30:00' AS admitted,
             admitted + to_hours(first_hour) AS first_row,
             admitted + to_hours(last_hour + 1) AS past_last_row,
             admitted + to_hours(first_positive + 6) AS onset,
             greatest(past_last_row, onset) AS ended
      FROM stays
    where: {onset_unknown: "no"}
    birth: {year: year, age: age}
    sex: {column: gender, female: [0], male: [1]}
    attributes: [hospital]
  visits: {query: *stays, start: admitted, end: ended}
  events:
    measurements:
      query: |
        UNPIVOT (
          SELECT * EXCLUDE (Age, Gender, Unit1, Unit2, HospAdmTime, ICULOS, SepsisLabel),
                 TIMESTAMP '2000-01-01 00:30:00' + to_hours(ICULOS::INTEGER) AS known
          FROM (FROM training_setA UNION ALL FROM training_setB)
        ) ON COLUMNS(* EXCLUDE (patient, known)) INTO NAME measure VALUE result
      code: "MEASURE//{measure}"
      value: result
      time: known
    unit: {query: *stays, where: {unit: {not: ""}}, static: true, code: "UNIT//{unit}"}
    hours_before: {query: *stays, static: true, code: HOSPITAL//hours_before_icu, value: hours_before}
    onset: {query: *stays, where: {onset: {not: ""}}, input: false, code: SEPSIS//onset, time: onset}
    first_row: {query: *stays, input: false, code: RECORD//begun, time: first_row}
    past_last_row: {query: *stays, input: false, code: RECORD//over, time: past_last_row}
  follow_up_ends: 2000-12-31  # how each record ended is known
task:
  name: sepsis
  landmarks: {every: 1h}
  # A prediction is made only at an hour that has a row. A fifth of the records begin after hour 1.
  eligibility: {with_codes: RECORD//begun, without_codes: RECORD//over}
  # The end of a record with no sepsis competes, so its last hours count as free of sepsis.
  outcome: {codes: SEPSIS//onset, until: discharge}
  horizons_days: [6h, 12h, 1]
splits: {tuning: 0.1, held_out: 0.3}
evaluation:
  groups: [hospital]

# The PhysioNet/Computing in Cardiology Challenge 2012: death in hospital, predicted 48 hours after
# admission to intensive care, fitted on set A and tested on set B.
#
#   ehrpipe run FOLDER --config examples/physionet2012.yaml --out OUT
#
# FOLDER holds Outcomes-a and Outcomes-b, and set-a and set-b with each set's files laid end to end
# and the file's name in a first column, RecordID. There are no dates, so every stay starts at one
# invented instant. The severity scores and the length of stay are no inputs.
source:
  subject_id: RecordID
  visit_id: RecordID
  subjects:
    # Every stay lasted 48 hours, so an earlier end, or a missing one, is put on day 3.
    query: &stays |
      WITH outcomes AS (
        SELECT 'A' AS challenge_set, * FROM "Outcomes-a" UNION ALL SELECT 'B', * FROM "Outcomes-b"
      ), people AS (
        SELECT RecordID,
               min(Value) FILTER (Parameter = 'Age') AS age,
               min(Value) FILTER (Parameter = 'Gender') AS gender
        FROM (FROM "set-a" UNION ALL FROM "set-b")
        WHERE Parameter IN ('Age', 'Gender')
        GROUP BY RecordID
      )
      SELECT RecordID, challenge_set, age, 2000 AS year,
             CASE gender WHEN '0' THEN 'F' WHEN '1' THEN 'M' END AS sex,
             TIMESTAMP '2000-01-01 12:00:00' AS admitted,
             admitted + to_days(greatest(3, CASE WHEN "In-hospital_death" = '1'
                                            THEN Survival ELSE Length_of_stay END::INTEGER)) AS ended,
             CASE WHEN "In-hospital_death" = '1' THEN ended END AS death
      FROM outcomes LEFT JOIN people USING (RecordID)
    birth: {year: year, age: age}
    sex: sex
    death: death
    attributes: [challenge_set]
  visits: {query: *stays, start: admitted, end: ended}
  events:
    unit_type:
      query: FROM (FROM "set-a" UNION ALL FROM "set-b") WHERE Parameter = 'ICUType'
      static: true
      code: "ICU_TYPE//{Value}"
    measurements:
      query: |
        SELECT RecordID, Parameter, Value,
               TIMESTAMP '2000-01-01 12:00:00' + (Time || ':00')::INTERVAL AS taken
        FROM (FROM "set-a" UNION ALL FROM "set-b")
      where:
        Parameter: {not: ["", RecordID, Age, Gender, ICUType]}
        Value: {not: "-1"}  # unknown
      code: "MEASURE//{Parameter}"
      value: Value
      time: taken
  follow_up_ends: 2000-12-31  # how each stay ended is known, and the longest took 171 days
task:
  name: death in hospital
  landmarks: {after_visit_start: [48h]}
  outcome: {event: death, until: discharge}
  horizons_days: 180
splits:
  held_out_where: {challenge_set: [B]}

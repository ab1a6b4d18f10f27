# NAFLD in Olmsted County (nafld1, nafld2 and nafld3 of R's survival package): death within five
# years of the index day.
#
#   ehrpipe run FOLDER --config examples/nafld.yaml --out OUT
#
# The tables count days from each subject's index day, so the queries give everyone the same
# invented one. Rows before it are history, and never prediction times.
source:
  subject_id: id
  subjects:
    query: &subjects |
      SELECT id, age, 2000 AS year, "case.id" AS matched_case,
             CASE male WHEN '1' THEN 'M' WHEN '0' THEN 'F' END AS sex,
             DATE '2000-07-01' AS index_day,
             index_day + futime::INTEGER AS last_seen,
             CASE WHEN status = '1' THEN last_seen END AS death
      FROM nafld1
    birth: {year: year, age: age}
    sex: sex
    death: death
    attributes: [matched_case]
  events:
    diagnoses:
      query: SELECT id, event, DATE '2000-07-01' + days::INTEGER AS day FROM nafld3
      code: "DX//{event}"
      time: day
    measurements:
      query: SELECT id, test, value, DATE '2000-07-01' + days::INTEGER AS day FROM nafld2
      where: {test: {not: [dbp, chol]}}  # in these files they are copies of sbp and hdl
      code: "LAB//{test}"
      value: value
      time: day
    body:
      query: SELECT id, name, value FROM nafld1 UNPIVOT (value FOR name IN (weight, height, bmi))
      static: true
      code: "BODY//{name}"
      value: value
  follow_up_ends: last_seen
task:
  name: death in five years
  landmarks: {query: *subjects, time: index_day}
  outcome: death
  horizons_days: 1826

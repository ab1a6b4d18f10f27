# Breast cancer (rotterdam and gbsg of R's survival package): recurrence or death within five years
# of surgery, fitted on the Rotterdam tumour bank and tested on the German trial.
#
#   ehrpipe run FOLDER --config examples/rotterdam-gbsg.yaml --out OUT
#
# Each file has one row per patient and no dates, so everyone has surgery on one invented day.
source:
  subject_id: id
  subjects:
    # The files' IDs overlap but are other people. GBSG records only the combined outcome. In
    # Rotterdam a death counts even if it came after the follow-up for recurrence had ended.
    query: &patients |
      WITH patients AS (
        SELECT 'rotterdam' AS cohort, pid, age,
               recur = '1' OR death = '1' AS had_event,
               CASE WHEN recur = '1' THEN rtime ELSE dtime END AS days
        FROM rotterdam
        UNION ALL
        SELECT 'gbsg', pid, age, status = '1', rfstime FROM gbsg
      )
      SELECT cohort || '-' || pid AS id, cohort, age, 1990 AS year, 'F' AS sex,
             had_event::INTEGER AS had_event,
             DATE '1990-07-01' AS surgery, surgery + days::INTEGER AS last_seen
      FROM patients
    birth: {year: year, age: age}
    sex: sex
    attributes: [cohort]
  events:
    tumour:
      # What both files have. Rotterdam gives the size in three classes, GBSG in millimetres.
      query: |
        WITH tumours AS (
          SELECT 'rotterdam-' || pid AS id, meno, grade, nodes, pgr, er, hormon,
                 CASE size WHEN '<=20' THEN '1' WHEN '20-50' THEN '2' ELSE '3' END AS size_class
          FROM rotterdam
          UNION ALL
          SELECT 'gbsg-' || pid, meno, grade, nodes, pgr, er, hormon,
                 CASE WHEN size::INTEGER <= 20 THEN '1' WHEN size::INTEGER <= 50 THEN '2' ELSE '3' END
          FROM gbsg
        )
        SELECT * FROM tumours
        UNPIVOT (value FOR name IN (meno, grade, nodes, pgr, er, hormon, size_class))
      static: true
      code: "TUMOUR//{name}"
      value: value
    endpoints:
      query: *patients
      where: {had_event: "1"}
      input: false
      code: ENDPOINT//recurrence_or_death
      time: last_seen
  follow_up_ends: last_seen
task:
  name: recurrence or death in five years
  landmarks: {query: *patients, time: surgery}
  outcome: {codes: ENDPOINT//recurrence_or_death}
  horizons_days: 1826
splits:
  held_out_where: {cohort: [gbsg]}

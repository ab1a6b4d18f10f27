# A model that travels. It is fitted on the Rotterdam tumour bank alone (rotterdam of R's survival
# package), and the German trial gets nothing but its zip and maps its own file with gbsg.yaml.
#
#   ehrpipe run FOLDER --config examples/rotterdam.yaml --out OUT
#   ehrpipe export-model OUT --to model.zip
#   ehrpipe evaluate FOLDER --config examples/gbsg.yaml --model model.zip --out TRIAL
#
# The file has no dates, so everyone has surgery on one invented day.
source:
  subject_id: pid
  subjects:
    query: &patients |
      SELECT pid, age, 1990 AS year, 'F' AS sex, (recur = '1' OR death = '1')::INTEGER AS had_event,
             DATE '1990-07-01' AS surgery,
             surgery + (CASE WHEN recur = '1' THEN rtime ELSE dtime END)::INTEGER AS last_seen
      FROM rotterdam
    birth: {year: year, age: age}
    sex: sex
  events:
    tumour:
      query: |
        SELECT * FROM (
          SELECT pid, meno, grade, nodes, pgr, er, hormon,
                 CASE size WHEN '<=20' THEN '1' WHEN '20-50' THEN '2' ELSE '3' END AS size_class
          FROM rotterdam
        ) UNPIVOT (value FOR name IN (meno, grade, nodes, pgr, er, hormon, size_class))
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

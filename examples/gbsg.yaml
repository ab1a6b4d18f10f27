# Another site's mapping: the German trial (gbsg of R's survival package), for the model that
# rotterdam.yaml trains. It spells its codes as that model does, and names its own prediction times.
source:
  subject_id: pid
  subjects:
    query: &patients |
      SELECT pid, age, status, 1990 AS year, 'F' AS sex,
             DATE '1990-07-01' AS surgery, surgery + rfstime::INTEGER AS last_seen
      FROM gbsg
    birth: {year: year, age: age}
    sex: sex
  events:
    tumour:
      # Rotterdam gives the size in three classes, and this trial in millimetres.
      query: |
        SELECT * FROM (
          SELECT pid, meno, grade, nodes, pgr, er, hormon,
                 CASE WHEN size::INTEGER <= 20 THEN '1' WHEN size::INTEGER <= 50 THEN '2' ELSE '3' END
                   AS size_class
          FROM gbsg
        ) UNPIVOT (value FOR name IN (meno, grade, nodes, pgr, er, hormon, size_class))
      static: true
      code: "TUMOUR//{name}"
      value: value
    endpoints:
      query: *patients
      where: {status: "1"}
      input: false
      code: ENDPOINT//recurrence_or_death
      time: last_seen
  follow_up_ends: last_seen
task:
  landmarks: {query: *patients, time: surgery}

# Serum free light chains in Olmsted County (flchain of R's survival package): death within ten
# years of the blood sample.
#
#   ehrpipe run FOLDER --config examples/flchain.yaml --out OUT
#
# The file has no IDs and no dates, so a row's number is its ID and everyone gives blood on one
# invented day. `chapter` is the cause of death, and is never an input.
source:
  subject_id: id
  subjects:
    query: &people |
      SELECT row_number() OVER () AS id, *, 2000 AS year, DATE '2000-07-01' AS sampled,
             sampled + futime::INTEGER AS last_seen,
             CASE WHEN death = '1' THEN last_seen END AS died_on
      FROM flchain
    birth: {year: year, age: age}
    sex: sex
    death: died_on
  events:
    results:
      query: |
        UNPIVOT (SELECT row_number() OVER () AS id, * FROM flchain)
        ON kappa, "lambda", "flc.grp", creatinine, mgus INTO NAME name VALUE value
      static: true
      code: "LAB//{name}"
      value: value
  follow_up_ends: last_seen
task:
  name: death in ten years
  landmarks: {query: *people, time: sampled}
  outcome: death
  horizons_days: 3652

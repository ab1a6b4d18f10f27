# Monoclonal gammopathy at the Mayo Clinic (mgus2 of R's survival package): progression to a plasma
# cell malignancy within ten years of the diagnosis, with which death competes.
#
#   ehrpipe run FOLDER --config examples/mgus2.yaml --out OUT
#
# Times are whole months from the diagnosis, which is put on one invented day. A progression is put
# a day earlier, so that it comes before a death in the same month.
source:
  subject_id: id
  subjects:
    query: &patients |
      SELECT id, age, sex, pstat, 1980 AS year, DATE '1980-07-01' AS diagnosed,
             diagnosed + round(ptime::INTEGER * 30.43)::INTEGER - 1 AS progressed,
             diagnosed + round(futime::INTEGER * 30.43)::INTEGER AS last_seen,
             CASE WHEN death = '1' THEN last_seen END AS died_on
      FROM mgus2
    birth: {year: year, age: age}
    sex: sex
    death: died_on
  events:
    results:
      query: UNPIVOT mgus2 ON hgb, creat, mspike INTO NAME name VALUE value
      static: true
      code: "LAB//{name}"
      value: value
    progressions:
      query: *patients
      where: {pstat: "1"}
      input: false
      code: ENDPOINT//progression
      time: progressed
  follow_up_ends: last_seen
task:
  name: progression in ten years
  landmarks: {query: *patients, time: diagnosed}
  outcome: {codes: ENDPOINT//progression}
  horizons_days: 3652

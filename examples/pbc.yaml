# The Mayo Clinic's PBC trial (pbcseq.csv of R's survival package): death within five years of
# each visit.
#
#   ehrpipe run FOLDER --config examples/pbc.yaml --out OUT --set splits.folds=5
#
# The file has one row per visit and counts days from enrolment, so everyone enrols on one invented
# day. A liver transplant ends a patient's follow-up, so it censors.
source:
  subject_id: id
  subjects:
    query: &patients |
      SELECT DISTINCT id, sex, status,
             DATE '1980-01-01' - round(age::DOUBLE * 365.25)::INTEGER AS birth,
             DATE '1980-01-01' + futime::INTEGER AS last_seen,
             CASE WHEN status = '2' THEN last_seen END AS death
      FROM pbcseq
    birth: birth
    sex: sex
    death: death
  visits:
    query: SELECT id, DATE '1980-01-01' + day::INTEGER AS date FROM pbcseq
    end: date
  events:
    findings:
      query: |
        SELECT id, DATE '1980-01-01' + day::INTEGER AS date, name, value FROM pbcseq
        UNPIVOT (value FOR name IN (edema, ascites, hepato, spiders, stage))
      code: "FINDING//{name}"
      value: value
      time: date
    labs:
      query: |
        SELECT id, DATE '1980-01-01' + day::INTEGER AS date, name, value FROM pbcseq
        UNPIVOT (value FOR name IN (bili, albumin, protime, chol, "alk.phos", ast, platelet))
      code: "LAB//{name}"
      value: value
      time: date
    transplants:
      query: *patients
      where: {status: "1"}
      input: false
      code: PR//transplant
      time: last_seen
  follow_up_ends: last_seen
task:
  name: death in five years
  outcome: death
  horizons_days: 1826

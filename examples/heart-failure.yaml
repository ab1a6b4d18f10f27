# After a first admission for heart failure: readmission in 30 days, and death in a year.
# On CMS DE-SynPUF's beneficiary summaries and inpatient claims, zipped as they are published.
#
#   ehrpipe run FOLDER --config examples/heart-failure.yaml --out OUT
#
# The data is synthetic, and its outcomes are nearly unrelated to history. The study shows the
# method, and no model of it is fit for use.
source:
  subject_id: DESYNPUF_ID
  visit_id: CLM_ID
  subjects:
    file: "*Beneficiary_Summary_File*"
    birth: BENE_BIRTH_DT
    sex: BENE_SEX_IDENT_CD
    death: BENE_DEATH_DT
  visits:
    file: &claims "*Inpatient_Claims*"
    where: &first_segment {SEGMENT: "1"}  # a second segment repeats its claim without the codes
    start: CLM_ADMSN_DT
    end: NCH_BENE_DSCHRG_DT
  events:
    diagnoses:
      file: *claims
      where: *first_segment
      each: ICD9_DGNS_CD_*
      code: "DX//{each}"
      ancestors: icd
    principal:  # it chooses the admissions, and the model reads it among the diagnoses
      file: *claims
      where: *first_segment
      code: "PRINCIPAL//{ICD9_DGNS_CD_1}"
      ancestors: icd
      input: false
    procedures:
      file: *claims
      where: *first_segment
      each: ICD9_PRCDR_CD_*
      code: "PR//{each}"
      ancestors: icd_procedures
  observed_from: 2008-01-01
  follow_up_ends: 2010-12-31

task:
  name: heart failure
  landmarks:
    # A claim's codes have no time of their own, so this is the day of discharge.
    first: {name: heart failure as the principal diagnosis, block: principal, codes: [428.x]}
    washout_days: 365  # without a year of claims, an earlier cancer could not be seen
  eligibility:
    min_age: 65
    without_codes: {name: cancer, block: diagnoses, ranges: [140-208], within_days: 365}
  outcomes:
    readmission: {event: next_visit, horizons_days: 30}
    death: {event: death, horizons_days: 365}

splits: {folds: 5}  # one split would hold out too few deaths to judge
evaluation: {compare: [charlson]}

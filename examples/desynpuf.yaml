# CMS DE-SynPUF: beneficiary summaries and inpatient claims, zipped as they are published.
#
#   ehrpipe run FOLDER --config examples/desynpuf.yaml --task readmission --out OUT
#
# The data is synthetic, and its deaths are nearly unrelated to history: a mortality AUC well
# above 0.5 points to a leak.
source:
  subject_id: DESYNPUF_ID
  visit_id: CLM_ID
  subjects:
    # One file a year. A subject's rows merge, and the death stands in one of them.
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
    # Claims have their codes side by side: {each} stands for every matching column in turn.
    diagnoses:
      file: *claims
      where: *first_segment
      each: ICD9_DGNS_CD_*
      code: "DX//{each}"
      ancestors: icd
    procedures:
      file: *claims
      where: *first_segment
      each: ICD9_PRCDR_CD_*
      code: "PR//{each}"
      ancestors: icd_procedures
  follow_up_ends: 2010-12-31

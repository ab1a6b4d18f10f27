# The Medical Expenditure Panel Survey (AHRQ): at the close of a panel's first year, who is admitted
# in its second, and who gets which diagnosis for the first time.
#
#   ehrpipe run FOLDER --config examples/meps.yaml --out OUT
#
# Panel N covers the years 1995 + N and 1996 + N. The complete ones are 12 and 15 to 22, and their
# codes are ICD-10 from 2016 on. To learn from other panels, or to test on others, add for example
#
#   --set "source.subjects.where.panel=[18,19,21]" --set "splits.held_out_where.panel=[21]"
#
# Most visits are dated by month alone, so all of a month's visits end on its last day and are one
# step. Every panel is laid on the years 2001 and 2002, so that no second year is a leap year. The
# files have no age, sex or death, and the birth is invented.
source:
  subject_id: person
  visit_id: visit
  subjects:
    query: SELECT DISTINCT person, panel, 1960 AS born FROM visits
    where: {panel: [12, 15, 16, 17, 18, 19]}
    birth: {year: born}
    attributes: [panel]
  visits:
    query: |
      SELECT person, visit, kind,
             last_day(make_date(file_year::INTEGER - panel::INTEGER + 6,
                                coalesce(end_month, month, '12')::INTEGER, 1)) AS month_end
      FROM visits
    start: month_end
    end: month_end
    kind: kind
  events:
    diagnoses:
      file: diagnoses
      code: ["ICD9CM//{icd9}", "ICD10CM//{icd10}", CONDITION//uncoded]
      ancestors: icd
    # A step has one kind, so each visit's own kind and specialty are also kept as codes.
    kinds:
      file: visits
      code: "VISIT//{kind}"
    specialties:
      file: visits
      code: ["SPECIALTY//{specialty}", "PROVIDER//{provider}", SPECIALTY//none]
  follow_up_ends: 2002-12-31
splits:
  held_out_where: {panel: [18, 19]}
task:
  name: second year
  landmarks:
    query: |
      SELECT DISTINCT person, DATE '2001-12-31' AS year_end FROM visits
      WHERE file_year::INTEGER = 1995 + panel::INTEGER
    time: year_end
  outcomes:
    admission: {codes: VISIT//IP, recurrent: true}
    hypertension: {codes: [ICD9CM//401, ICD10CM//I10]}
    diabetes: {codes: [ICD9CM//250, ICD10CM//E11]}
    lipid_disorder: {codes: [ICD9CM//272, ICD10CM//E78]}
    asthma: {codes: [ICD9CM//493, ICD10CM//J45]}
    anxiety: {codes: [ICD9CM//300, ICD10CM//F41]}
  horizons_days: 365

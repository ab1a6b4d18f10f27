# Synthea CSV exports. Old ones have ID and DATE, newer ones Id, START and STOP.
# An event's STOP lies in its future, so it is never read.
source:
  subject_id: PATIENT
  visit_id: ENCOUNTER
  subjects:
    file: patients
    subject_id: [Id, patient]
    birth: BIRTHDATE
    sex: GENDER?
    death: DEATHDATE
  visits:
    file: encounters
    visit_id: Id
    start: [START, DATE]
    end: [STOP, DATE]
    kind: ENCOUNTERCLASS?
    inpatient_kinds: [inpatient]
    where: {CODE: {not: "308646001"}}  # death certification
  events:
    conditions:
      file: conditions
      code: "DX//{CODE}"
      time: [START, DATE]
      descriptions: {file: conditions, code: "DX//{CODE}", text: DESCRIPTION}
    procedures:
      file: procedures
      code: "PR//{CODE}"
      time: [START, DATE]
      descriptions: {file: procedures, code: "PR//{CODE}", text: DESCRIPTION}
    medications:
      file: medications
      code: "RX//{CODE}"
      time: [START, DATE]
      descriptions: {file: medications, code: "RX//{CODE}", text: DESCRIPTION}
    immunizations:
      file: immunizations
      code: "VACCINE//{CODE}"
      time: DATE
      descriptions: {file: immunizations, code: "VACCINE//{CODE}", text: DESCRIPTION}
    allergies:
      file: allergies
      code: "ALLERGY//{CODE}"
      time: START
      descriptions: {file: allergies, code: "ALLERGY//{CODE}", text: DESCRIPTION}
    observations:
      file: observations
      code: "LAB//{CODE}"
      time: DATE
      value: VALUE
      unit: UNITS?
      # The cause of death, and the simulator's own life-year scores.
      where: {CODE: {not: [69453-9, QALY, DALY, QOLS]}}
      descriptions: {file: observations, code: "LAB//{CODE}", text: DESCRIPTION}
  # No table says when the simulation stopped.
  follow_up_ends: end_of_data

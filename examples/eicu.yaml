# The eICU preset's task, death in hospital from 24 hours into the unit stay, tested on hospitals
# that the model has not seen and compared with APACHE IVa.
#
#   ehrpipe run FOLDER --config examples/eicu.yaml --out OUT
preset: eicu
source:
  visits:
    # APACHE writes -1 where it made no prediction.
    query: |
      SELECT patientunitstayid, unittype, apache,
             TIMESTAMP '2000-07-01 12:00:00' AS admitted,
             admitted + to_minutes(hospitaldischargeoffset::INTEGER) AS discharged
      FROM patient LEFT JOIN (
        SELECT patientunitstayid, predictedhospitalmortality::DOUBLE AS apache
        FROM apachepatientresult
        WHERE apacheversion = 'IVa' AND apache >= 0
      ) USING (patientunitstayid)
    attributes: [apache]
splits:
  by: hospitalid
evaluation:
  compare: [apache]

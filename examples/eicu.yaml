# The eICU preset's task, death in hospital from 24 hours into the unit stay, tested on hospitals
# that the model has not seen and compared with APACHE IVa.
#
#   ehrpipe run FOLDER --config examples/eicu.yaml --out OUT
#
# FOLDER holds eICU's tables. The demo's vital signs and laboratory results come on an hourly grid
# from YAIB (Yet Another ICU Benchmark), as dyn.parquet. Copy or link that file into FOLDER, or put
# both folders into one. Without it, the model reads eICU's own tables alone. YAIB chose its
# stays afterwards, so having no such rows says a little about a stay's future.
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
  events:
    hourly:
      # The row of hour h sums up the hour that starts then, so it is known an hour later.
      query: |
        UNPIVOT (
          SELECT * EXCLUDE (stay_id, time), stay_id AS patientunitstayid,
                 TIMESTAMP '2000-07-01 13:00:00' + to_seconds(round(time::DOUBLE)) AS known
          FROM dyn
        ) ON COLUMNS(* EXCLUDE (patientunitstayid, known)) INTO NAME measure VALUE result
      optional: true
      code: "MEASURE//{measure}"
      value: result
      time: known
splits:
  by: hospitalid
evaluation:
  compare: [apache]

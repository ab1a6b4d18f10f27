# MEDS 0.3 and 0.4. It has no visits, so each day with events is one.
source:
  subject_id: [subject_id, patient_id]
  decimal: point
  subjects:
    file: &shards "data/**/*.parquet"
    where: {code: {prefix: MEDS_BIRTH}}
    birth: time
  deaths:
    file: *shards
    where: {code: {prefix: MEDS_DEATH}}
    time: {column: time, midnight_is_date: true}
  splits: {file: metadata/subject_splits.parquet, split: split, optional: true, other_names: held_out}
  events:
    events:
      file: *shards
      code: "{code}"
      time: time
      value: ["numeric_value?", "text_value?"]
      unit: unit?
      untimed_is_static: true  # traits, of which GENDER//F or SEX//female also gives the sex
      # MIMIC's discharge code for a death gives the outcome away.
      where: {code: {not_prefix: [MEDS_BIRTH, MEDS_DEATH, HOSPITAL_DISCHARGE//DIED]}}
      descriptions: {file: metadata/codes.parquet, code: "{code}", text: description}
      # That file lists the codes of this data set, the rarest included, so it stays out of models.
      ancestors: {system: icd, file: metadata/codes.parquet, code: "{code}", ancestor: parent_codes, private: true}
  # MEDS records no end of follow-up. With this one, survivors are followed as long as the dead.
  follow_up_ends: end_of_data

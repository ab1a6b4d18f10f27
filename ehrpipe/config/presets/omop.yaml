# OMOP CDM 5.3 and 5.4. Concept 0 is unmapped, so a code falls back to its source concept.
# Source values are never read: they may hold free text. The CDM writes an unknown time as midnight.
source:
  subject_id: person_id
  visit_id: visit_occurrence_id?
  subjects:
    file: person
    birth: {year: year_of_birth, month: "month_of_birth?", day: "day_of_birth?", column: "birth_datetime?"}
    sex: gender_concept_id?
  deaths:
    file: death
    time: {column: [death_datetime, death_date], midnight_is_date: true}
  visits:
    file: visit_occurrence
    visit_id: visit_occurrence_id
    start: {column: [visit_start_datetime, visit_start_date], midnight_is_date: true}
    end: {column: [visit_end_datetime, visit_end_date], midnight_is_date: true}
    kind: visit_concept_id?
    inpatient_kinds: [
      9201, 262,  # an inpatient visit, and one by way of the emergency room
      8717, 32254, 32760, 38004515, 8971,  # hospitals, psychiatric ones among them
      32037, 581379, 581383, 581384,  # intensive, critical and cardiac care, and nurseries
      # By the type of hospital or unit.
      38004270, 38004274, 38004275, 38004276, 38004277, 38004278, 38004279, 38004280, 38004281,
      38004282, 38004283, 38004284, 38004285, 38004286, 38004287, 38004288, 38004290, 38004291,
    ]
    died: {"discharge*_to_concept_id?": "4216643"}  # "Patient died"; 5.4 renamed the column
    in_progress: {"visit_type_concept_id?": "32220"}  # "Still patient": its end is the export's day
  events:
    conditions:
      file: condition_occurrence
      code: ["DX//{condition_concept_id}", "DX//{condition_source_concept_id}"]
      unmapped: &none ["0", "0.0"]
      time: {column: [condition_start_datetime, condition_start_date], midnight_is_date: true}
      # That date is when the condition began, and many sites put the admission there. So it is known
      # at discharge, unless its status is admission, preliminary, referral or before an operation.
      known_at_discharge:
        "condition_status_concept_id?": {not: [32890, 32901, 32907, 4203942, 32899, 4033240, 32904, 32905, 32910, 32900]}
      descriptions: {file: &concepts [concept, 2b_concept], code: "DX//{concept_id}", text: concept_name}
      ancestors: &ancestors {file: concept_ancestor, code: descendant_concept_id, ancestor: ancestor_concept_id}
    procedures:
      file: procedure_occurrence
      code: ["PR//{procedure_concept_id}", "PR//{procedure_source_concept_id}"]
      unmapped: *none
      time: {column: [procedure_datetime, procedure_date], midnight_is_date: true}
      descriptions: {file: *concepts, code: "PR//{concept_id}", text: concept_name}
      ancestors: *ancestors
    drugs:
      file: drug_exposure
      code: ["RX//{drug_concept_id}", "RX//{drug_source_concept_id}"]
      unmapped: *none
      time: {column: [drug_exposure_start_datetime, drug_exposure_start_date], midnight_is_date: true}
      descriptions: {file: *concepts, code: "RX//{concept_id}", text: concept_name}
      ancestors: *ancestors
    devices:
      file: device_exposure
      code: ["DEVICE//{device_concept_id}", "DEVICE//{device_source_concept_id}"]
      unmapped: *none
      time: {column: [device_exposure_start_datetime, device_exposure_start_date], midnight_is_date: true}
      descriptions: {file: *concepts, code: "DEVICE//{concept_id}", text: concept_name}
      ancestors: *ancestors
    measurements:
      file: measurement
      code: ["LAB//{measurement_concept_id}", "LAB//{measurement_source_concept_id}"]
      unmapped: *none
      time: {column: [measurement_datetime, measurement_date], midnight_is_date: true, delay: 12h}  # of the sample
      value: value_as_number?
      operator: {column: "operator_concept_id?", above: [4172704, 4171755], below: [4171756, 4171754]}
      category: value_as_concept_id?
      unit: unit_concept_id?
      descriptions: {file: *concepts, code: "LAB//{concept_id}", text: concept_name}
      ancestors: *ancestors
    observations:
      file: observation
      code: ["OBS//{observation_concept_id}", "OBS//{observation_source_concept_id}"]
      unmapped: *none
      time: {column: [observation_datetime, observation_date], midnight_is_date: true}
      value: value_as_number?
      category: value_as_concept_id?
      unit: unit_concept_id?
      descriptions: {file: *concepts, code: "OBS//{concept_id}", text: concept_name}
      ancestors: *ancestors
  follow_up_ends:
    periods:
      file: observation_period
      start: observation_period_start_date
      end: observation_period_end_date

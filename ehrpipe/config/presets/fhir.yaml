# FHIR R4 bulk exports. Each type of resource is a view with the columns `file` and `resource`,
# and the fhir_ functions are described in the manual's page on sources.
# No query drops a row: those that `where` leaves out are counted as filtered.
source:
  subject_id: patient
  visit_id: encounter
  subjects:
    query: |
      SELECT resource->>'id' AS patient,
        resource->>'gender' AS gender,
        regexp_replace(resource->>'birthDate', '^(\d{4}-\d\d)$', '\1-01') AS birth,
        resource->>'deceasedDateTime' AS death,
        resource->>'deceasedBoolean' AS deceased
      FROM Patient
    birth: birth
    sex: gender
    death: death
    died: {deceased: "true"}
  visits:
    # The end of an encounter that is under way is only a plan. An outpatient visit that is
    # finished, and states no end, ended on its day. A stay in a ward or the emergency department
    # that is `partOf` another encounter is no visit of its own. MIMIC classes its hospital
    # stays by the way in which they began, so they are told by their identifier.
    query: |
      SELECT fhir_id(resource->'subject', 'Patient') AS patient,
        resource->>'id' AS encounter,
        resource->>'status' AS status,
        CASE WHEN list_contains(resource->>'$.identifier[*].system',
            'http://mimic.mit.edu/fhir/mimic/identifier/encounter-hosp') THEN 'IMP'
          ELSE resource->>'$.class.code' END AS class,
        resource->>'$.period.start' AS start,
        CASE WHEN status IN ('arrived', 'triaged', 'in-progress', 'onleave') THEN NULL
          ELSE coalesce(resource->>'$.period.end',
            CASE WHEN status = 'finished' AND class IN ('AMB', 'VR', 'HH') THEN start[:10] END)
        END AS "end",
        fhir_whole_encounter(resource->>'id') != (resource->>'id') AS is_part,
        list_contains(resource->>'$.type[*].coding[*].code', '308646001') AS certifies_death,
        file
      FROM Encounter
    start: start
    end: end
    kind: class
    inpatient_kinds: [IMP, ACUTE, NONAC]
    where:
      status: {not: [planned, cancelled, entered-in-error]}
      is_part: {not: "true"}
      certifies_death: {not: "true"}
  events:
    conditions:
      # Known when recorded, or else at the encounter's end. The onset can lie years before
      # either, and clinicalStatus and the abatement lie in the future.
      query: &conditions |
        SELECT fhir_id(resource->'subject', 'Patient') AS patient,
          fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
          list_has_any(resource->>'$.verificationStatus.coding[*].code',
            ['refuted', 'entered-in-error']) AS is_withdrawn,
          fhir_time(resource->>'recordedDate') AS time,
          unnest(fhir_coding(json_extract(resource, 'code'))), file
        FROM Condition
      code: "DX//{system}//{code}"
      unmapped: uncoded
      time: time
      where: {is_withdrawn: {not: "true"}}
      descriptions: {query: *conditions, code: "DX//{system}//{code}", text: display}
    procedures:
      query: &procedures |
        SELECT fhir_id(resource->'subject', 'Patient') AS patient,
          fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
          resource->>'status' AS status,
          fhir_time(coalesce(resource->>'performedDateTime',
            resource->>'$.performedPeriod.end',
            CASE WHEN status IS DISTINCT FROM 'in-progress'
              THEN resource->>'$.performedPeriod.start' END)) AS time,
          unnest(fhir_coding(json_extract(resource, 'code'))), file
        FROM Procedure
      code: "PR//{system}//{code}"
      unmapped: uncoded
      time: time
      where: {status: {not: [preparation, not-done, entered-in-error]}}
      descriptions: {query: *procedures, code: "PR//{system}//{code}", text: display}
    medications:
      # The drug is coded in the request, in a Medication inside it, or in one that it refers to.
      # A mixture with no code of its own gives a row for each ingredient.
      query: &medications |
        WITH products AS (
          SELECT resource->>'id' AS id, min(resource) AS product FROM Medication GROUP BY id
        ), ingredients AS (
          SELECT id, unnest(product->'$.ingredient[*]') AS ingredient
          FROM products WHERE NOT json_exists(product, '$.code.coding')
        ), drugs AS (
          SELECT id, product->'code' AS concept
          FROM products WHERE json_exists(product, '$.code.coding')
          UNION ALL
          SELECT ingredients.id, coalesce(ingredient->'itemCodeableConcept', product->'code')
          FROM ingredients
          LEFT JOIN products ON products.id = fhir_id(ingredient->'itemReference', 'Medication')
        ), requests AS (
          SELECT *, fhir_id(resource->'medicationReference', 'Medication') AS drug
          FROM MedicationRequest
        )
        SELECT fhir_id(resource->'subject', 'Patient') AS patient,
          fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
          resource->>'status' AS status,
          resource->>'doNotPerform' AS is_forbidden,
          fhir_time(resource->>'authoredOn') AS time,
          unnest(fhir_coding(coalesce(
            json_extract(resource, 'medicationCodeableConcept'),
            [json_extract(one, 'code') FOR one IN json_extract(resource, '$.contained[*]')
              IF '#' || (one->>'id') = drug][1],
            drugs.concept,
            json_extract(resource, 'medicationReference')))), file
        FROM requests LEFT JOIN drugs ON drugs.id = requests.drug
      code: "RX//{system}//{code}"
      unmapped: uncoded
      time: time
      where:
        status: {not: [draft, cancelled, entered-in-error]}
        is_forbidden: {not: "true"}
      descriptions: {query: *medications, code: "RX//{system}//{code}", text: display}
    immunizations:
      query: &immunizations |
        SELECT fhir_id(resource->'patient', 'Patient') AS patient,
          fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
          resource->>'status' AS status,
          fhir_time(coalesce(resource->>'recorded', resource->>'occurrenceDateTime')) AS time,
          unnest(fhir_coding(json_extract(resource, 'vaccineCode'))), file
        FROM Immunization
      code: "VACCINE//{system}//{code}"
      unmapped: uncoded
      time: time
      where: {status: {not: [not-done, entered-in-error]}}
      descriptions: {query: *immunizations, code: "VACCINE//{system}//{code}", text: display}
    observations:
      # One row for the observation, and one more for each of its components.
      query: &observations |
        WITH results AS (
          SELECT fhir_id(resource->'subject', 'Patient') AS patient,
            fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
            resource->>'status' AS status,
            fhir_time(coalesce(resource->>'issued', resource->>'effectiveInstant',
              resource->>'effectiveDateTime', resource->>'$.effectivePeriod.end',
              resource->>'$.effectivePeriod.start')) AS time,
            unnest(list_prepend(resource, resource->'$.component[*]')) AS result, file
          FROM Observation
        )
        SELECT * EXCLUDE (result), unnest(fhir_coding(json_extract(result, 'code'))),
          coalesce(result->>'$.valueQuantity.value', result->>'valueInteger',
            result->>'valueString') AS value,
          result->>'$.valueQuantity.comparator' AS comparator,
          coalesce(result->>'$.valueQuantity.code', result->>'$.valueQuantity.unit') AS unit,
          coalesce(nullif(fhir_coding(json_extract(result, 'valueCodeableConcept')).code, 'uncoded'),
            result->>'$.valueCodeableConcept.text', result->>'valueBoolean',
            (result->>'$.valueRatio.numerator.value') || ':'
              || (result->>'$.valueRatio.denominator.value')) AS category
        FROM results
      code: "LAB//{system}//{code}"
      unmapped: uncoded
      time: time
      value: value
      operator: comparator
      unit: unit
      category: category
      where:
        status: {not: [registered, cancelled, entered-in-error]}
        code: {not: 69453-9}  # the cause of death
      descriptions: {query: *observations, code: "LAB//{system}//{code}", text: display}
  decimal: point
  # An export does not say until when deaths are known.
  follow_up_ends: end_of_data

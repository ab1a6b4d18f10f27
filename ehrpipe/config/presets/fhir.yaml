# FHIR bulk exports and Bundles, of R4 or R5. Each type of resource is a view with the columns `file`
# and `resource`. The manual's page on FHIR describes these views and the fhir_ functions.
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
        resource->>'deceasedBoolean' AS deceased,
        resource->>'status' AS status
      FROM Patient
    birth: birth
    sex: gender
    death: death
    died: {deceased: "true"}
    where: {"status?": {not: entered-in-error}}
  visits:
    # A stay in a ward or the emergency department within another encounter is no visit of its own.
    # A death is told in words, by HL7's or SNOMED's code, or by a number of US billing.
    query: |
      SELECT patient, id AS encounter, status, class, start, "end", is_over,
        fhir_whole_encounter(id) != id AS is_part,
        list_contains(resource->>'$.type[*].coding[*].code', '308646001') AS certifies_death,
        took_place AND list_bool_or([
          regexp_matches(lower(concat_ws('|', '', one->>'code', one->>'display', one->>'text', '')),
            '\|((exp|371828006|397709008|419099009)\||(patient )?(expired|died|deceased|dead|death)\b)')
          OR (one->>'code') IN ('20', '40', '41', '42')
            AND regexp_matches(lower(one->>'system'), 'nubc|v2.0112|113883\.(12\.112|6\.301\.5)')
          FOR one IN list_append(json_extract(disposition, '$.coding[*]'), disposition)]) AS is_fatal,
        file
      FROM (
        SELECT *, coalesce(resource->'hospitalization', resource->'admission')
          ->'dischargeDisposition' AS disposition
        FROM fhir_encounters()
        WHERE EXISTS (FROM Encounter))  -- a query sees an export only if it names a type
    start: start
    end: end
    kind: class
    inpatient_kinds: [IMP, ACUTE, NONAC]
    died: {"is_fatal?": "true"}
    ended: {"is_over?": "true"}
    where:
      status: {not: [planned, cancelled, entered-in-error]}
      is_part: {not: "true"}
      certifies_death: {not: "true"}
  events:
    conditions:
      # Known when recorded, or else at the encounter's end. The onset can lie years before
      # either, and clinicalStatus and the abatement lie in the future. A later encounter that
      # names the condition under `diagnosis` has it too.
      query: &conditions |
        WITH stated AS (
          SELECT file, resource FROM Condition
          UNION ALL
          SELECT file, json_merge_patch(one, json_object('id', NULL, 'subject', resource->'subject',
            'encounter', {'reference': resource->>'id'}))
          FROM (SELECT *, unnest(resource->'$.contained[*]') AS one FROM Encounter)
          WHERE (one->>'resourceType') = 'Condition'
        ), own AS (
          SELECT resource->>'id' AS id, fhir_id(resource->'subject', 'Patient') AS patient,
            fhir_id(resource->'encounter', 'Encounter') AS encounter,
            fhir_time(resource->>'recordedDate') AS time,
            coalesce(time, (SELECT min(coalesce(start, "end")) FROM fhir_encounters() visit
              WHERE visit.id = encounter)) AS since,
            resource->>'$.verificationStatus.coding[*].code' AS statuses,
            resource->'code' AS concept, file
          FROM stated
        ), named AS (
          SELECT *, (SELECT list(DISTINCT naming.encounter) FROM fhir_diagnoses('Condition') naming
            WHERE naming.id = own.id AND naming.patient = own.patient
              AND (since IS NULL OR since[:10] < naming.start[:10])
              AND naming.encounter IS DISTINCT FROM own.encounter) AS later
          FROM own
        ), mentions AS (
          FROM named WHERE since IS NOT NULL OR later IS NULL
          UNION ALL
          SELECT * REPLACE (unnest(later) AS encounter, NULL AS time) FROM named
        )
        SELECT patient, fhir_whole_encounter(encounter) AS encounter, time,
          list_has_any(statuses, ['refuted', 'entered-in-error']) AS is_withdrawn,
          CASE WHEN list_has_any(statuses, ['unconfirmed', 'provisional', 'differential'])
            THEN coding.code END AS suspected,
          unnest(struct_update(coding, code := if(suspected IS NULL, coding.code, 'uncoded'))), file
        FROM (SELECT *, unnest(fhir_codings(concept)) AS coding FROM mentions)
      code: &condition ["SUSPECTED//{system}//{suspected?}", "DX//{system}//{code}"]
      ancestors: {system: icd, only: DX//}  # a suspicion joins no group of diagnoses
      unmapped: uncoded
      not_input: {"is_further?": "true"}
      time: time
      where: {is_withdrawn: {not: "true"}}
      descriptions: {query: *conditions, code: *condition, text: display}
    procedures:
      query: &procedures |
        SELECT fhir_id(resource->'subject', 'Patient') AS patient,
          resource->>'status' AS status,
          fhir_time(coalesce(resource->>'performedDateTime', resource->>'occurrenceDateTime',
            period->>'end',
            CASE WHEN status IS DISTINCT FROM 'in-progress' THEN period->>'start' END)) AS time,
          fhir_whole_encounter(coalesce(
            fhir_id(resource->'encounter', 'Encounter'), if(time IS NULL, named, NULL))) AS encounter,
          unnest(fhir_codings(json_extract(resource, 'code')), recursive := true), file
        FROM (
          SELECT *, coalesce(resource->'performedPeriod', resource->'occurrencePeriod') AS period,
            (SELECT first(encounter ORDER BY start, encounter) FROM fhir_diagnoses('Procedure')
              WHERE id = (own.resource->>'id')) AS named
          FROM Procedure own)
      code: "PR//{system}//{code}"
      ancestors: icd_procedures
      unmapped: uncoded
      not_input: {"is_further?": "true"}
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
          SELECT ingredients.id,
            coalesce(ingredient->'itemCodeableConcept', ingredient->'$.item.concept', product->'code')
          FROM ingredients
          LEFT JOIN products ON products.id = fhir_id(
            coalesce(ingredient->'itemReference', ingredient->'$.item.reference'), 'Medication')
        ), requests AS (
          SELECT *,
            coalesce(resource->'medicationReference', resource->'$.medication.reference') AS link,
            fhir_id(link, 'Medication') AS drug
          FROM MedicationRequest
        )
        SELECT fhir_id(resource->'subject', 'Patient') AS patient,
          fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
          resource->>'status' AS status,
          resource->>'intent' AS intent,
          resource->>'doNotPerform' AS is_forbidden,
          fhir_time(resource->>'authoredOn') AS time,
          unnest(fhir_codings(coalesce(
            json_extract(resource, 'medicationCodeableConcept'),
            json_extract(resource, '$.medication.concept'),
            [json_extract(one, 'code') FOR one IN json_extract(resource, '$.contained[*]')
              IF '#' || (one->>'id') = drug][1],
            drugs.concept, link)), recursive := true), file
        FROM requests LEFT JOIN drugs ON drugs.id = requests.drug
      code: "RX//{system}//{code}"
      ancestors: atc
      unmapped: uncoded
      not_input: {"is_further?": "true"}
      time: time
      where:
        status: {not: [draft, cancelled, entered-in-error]}
        "intent?": {not: [proposal, option]}
        is_forbidden: {not: "true"}
      descriptions: {query: *medications, code: "RX//{system}//{code}", text: display}
    immunizations:
      query: &immunizations |
        SELECT fhir_id(resource->'patient', 'Patient') AS patient,
          fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
          resource->>'status' AS status,
          fhir_time(coalesce(resource->>'recorded', resource->>'occurrenceDateTime')) AS time,
          unnest(fhir_codings(json_extract(resource, 'vaccineCode')), recursive := true), file
        FROM Immunization
      code: "VACCINE//{system}//{code}"
      unmapped: uncoded
      not_input: {"is_further?": "true"}
      time: time
      where: {status: {not: [not-done, entered-in-error]}}
      descriptions: {query: *immunizations, code: "VACCINE//{system}//{code}", text: display}
    observations:
      # One row for the observation, and one more for each of its components. With no `issued`, a
      # result is dated by its sample, unless it was observed at the bedside. The answer "None" is
      # put in lower case, so that it is not taken for an empty cell.
      query: &observations |
        WITH results AS (
          SELECT fhir_id(resource->'subject', 'Patient') AS patient,
            fhir_whole_encounter(fhir_id(resource->'encounter', 'Encounter')) AS encounter,
            resource->>'status' AS status,
            fhir_time(coalesce(resource->>'issued', resource->>'effectiveInstant',
              resource->>'effectiveDateTime', resource->>'$.effectivePeriod.end',
              resource->>'$.effectivePeriod.start')) AS time,
            CASE WHEN (resource->>'issued') IS NOT NULL
              OR list_has_any(resource->>'$.category[*].coding[*].code',
                ['vital-signs', 'survey', 'exam', 'social-history', 'activity'])
              THEN time END AS known,
            unnest(list_prepend(resource, resource->'$.component[*]')) AS result, file
          FROM Observation
        ), ranges AS (
          SELECT *, result->'valueRange' AS span,
            TRY_CAST(span->>'$.low.value' AS DOUBLE) AS low,
            TRY_CAST(span->>'$.high.value' AS DOUBLE) AS high,
            coalesce(result->'valueQuantity', span->'low', span->'high') AS quantity
          FROM results
        )
        SELECT * EXCLUDE (result, span, low, high, quantity),
          unnest(fhir_codings(json_extract(result, 'code')), recursive := true),
          coalesce(((low + high) / 2)::VARCHAR, quantity->>'value', result->>'valueInteger',
            regexp_replace(result->>'valueString', '^None$', 'none')) AS value,
          CASE WHEN span IS NULL THEN quantity->>'comparator'
            WHEN high IS NULL THEN '>=' WHEN low IS NULL THEN '<=' END AS comparator,
          coalesce(quantity->>'code', quantity->>'unit') AS unit,
          lower(coalesce(
            nullif(fhir_coding(json_extract(result, 'valueCodeableConcept')).code, 'uncoded'),
            result->>'$.valueCodeableConcept.text', result->>'valueBoolean',
            (result->>'$.valueRatio.numerator.value') || ':'
              || (result->>'$.valueRatio.denominator.value'))) AS category
        FROM ranges
      code: "LAB//{system}//{code}"
      unmapped: uncoded
      not_input: {"is_further?": "true"}
      time: {column: ["known?", time], sampled: time, delay: 12h}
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

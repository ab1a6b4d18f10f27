-- The ID in a reference, however the server spells it. A reference to another type keeps its
-- prefix, so that Group/7 is never taken for Patient/7.
CREATE MACRO fhir_id(reference, kind) AS regexp_replace(
    regexp_replace(reference->>'reference', '/_history/[^/]*$', ''),
    '^(.*/)?' || kind || '/|^urn:uuid:', '');

-- What is dated by its year or month alone is not known until that has ended.
CREATE MACRO fhir_time(text) AS CASE length(text)
    WHEN 4 THEN text || '-12-31'
    WHEN 7 THEN coalesce(last_day(TRY_CAST(text || '-01' AS DATE))::VARCHAR, text)
    ELSE text END;

CREATE MACRO fhir_system(url) AS CASE
    WHEN url LIKE '%loinc.org' OR url = 'urn:oid:2.16.840.1.113883.6.1' THEN 'LOINC'
    WHEN url LIKE '%/rxnorm' OR url = 'urn:oid:2.16.840.1.113883.6.88' THEN 'RXNORM'
    WHEN url LIKE '%/sid/cvx' OR url = 'urn:oid:2.16.840.1.113883.12.292' THEN 'CVX'
    WHEN url LIKE '%snomed.info/sct%' OR url = 'urn:oid:2.16.840.1.113883.6.96' THEN 'SNOMED'
    WHEN url = 'urn:oid:2.16.840.1.113883.6.90' THEN 'ICD-10-CM'
    WHEN url LIKE '%hl7.org/fhir/sid/%' THEN upper(regexp_extract(url, '[^/]*$'))
    ELSE coalesce(regexp_replace(url, '^https?://|^urn:oid:', ''), 'LOCAL') END;

-- Servers list a concept's codings in any order, so which is first must not depend on it: a standard
-- system comes before a local one, and then the alphabet decides. Free text is never a code.
CREATE MACRO fhir_codings(concept) AS [
    struct_insert(one, is_further := place > 1)
    FOR one, place IN list_sort(list_append([
        {
            'rank': coalesce(list_position(
                ['LOINC', 'RXNORM', 'CVX', 'SNOMED', 'ICD-10-CM', 'ICD-10', 'ICD-9-CM', 'NDC'],
                fhir_system(coding->>'system')), 99),
            'system': fhir_system(coding->>'system'),
            'code': coding->>'code',
            'display': coding->>'display'
        }
        FOR coding IN json_extract(concept, '$.coding[*]')
        IF (coding->>'code') IS NOT NULL
            AND NOT regexp_matches(coalesce(coding->>'system', ''), 'NullFlavor|data-absent-reason')
    ], {'rank': 100, 'system': NULL, 'code': if(concept IS NULL, NULL, 'uncoded'), 'display': NULL}))
    IF place = 1 OR one.rank < 100
];

CREATE MACRO fhir_coding(concept) AS fhir_codings(concept)[1];

-- Where either is only a date, calendar days decide.
CREATE MACRO fhir_is_by(one, other) AS CASE
    WHEN least(length(one), length(other)) <= 10 THEN one[:10] <= other[:10]
    ELSE TRY_CAST(one AS TIMESTAMPTZ) <= TRY_CAST(other AS TIMESTAMPTZ) END;

-- Each line of Encounter, of R4 or R5.
CREATE MACRO fhir_encounters() AS TABLE
WITH fields AS (
    SELECT *, resource->>'id' AS id,
        fhir_id(resource->'subject', 'Patient') AS patient,
        resource->>'status' AS status,
        -- MIMIC classes its hospital stays by the way in which they began.
        CASE WHEN list_contains(resource->>'$.identifier[*].system',
                'http://mimic.mit.edu/fhir/mimic/identifier/encounter-hosp') THEN 'IMP'
            ELSE coalesce(resource->>'$.class.code', [
                coding->>'code' FOR coding IN json_extract(resource, '$.class[*].coding[*]')
                IF (coding->>'system') LIKE '%ActCode'][1], resource->>'$.class[0].coding[0].code')
        END AS class,
        coalesce(resource->'period', resource->'actualPeriod') AS period,
        TRY_CAST(resource->>'$.length.value' AS DOUBLE) * CASE resource->>'$.length.code'
            WHEN 's' THEN 1 WHEN 'min' THEN 60 WHEN 'h' THEN 3600 WHEN 'd' THEN 86400 END AS seconds
    FROM Encounter
)
SELECT * EXCLUDE (period, seconds),
    status IN ('finished', 'completed', 'discharged', 'discontinued') AS is_over,
    coalesce(status NOT IN ('planned', 'cancelled', 'entered-in-error'), true) AS took_place,
    class IN ('AMB', 'EMER', 'FLD', 'HH', 'PRENC', 'VR') AS is_outpatient,
    CASE length(period->>'start') WHEN 4 THEN (period->>'start') || '-01-01'
        WHEN 7 THEN (period->>'start') || '-01' ELSE period->>'start' END AS start,
    -- The end of an encounter that is under way is only a plan.
    CASE WHEN status IN ('arrived', 'triaged', 'in-progress', 'onleave', 'on-hold') THEN NULL
        WHEN (period->>'end') IS NOT NULL THEN fhir_time(period->>'end')
        WHEN is_over THEN (TRY_CAST(fhir_time(period->>'start')[:19] AS TIMESTAMP)
            + to_seconds(coalesce(seconds, if(is_outpatient, 0, NULL))))::DATE::VARCHAR
    END AS "end"
FROM fields;

-- Each encounter, with the outermost one of the same patient that holds it. `partOf` may be purely
-- administrative, so it counts only where the part ends during the whole, and hides no admission.
CREATE VIEW fhir_wholes AS
WITH RECURSIVE stays AS (
    SELECT id, min(fhir_id(resource->'partOf', 'Encounter')) AS parent, min(patient) AS patient,
        min(start) AS start, max("end") AS "end", bool_or(is_over) AS is_over,
        bool_or(is_outpatient) AS is_outpatient,
        bool_or(class IN ('IMP', 'ACUTE', 'NONAC')) AS is_inpatient
    FROM fhir_encounters() WHERE took_place GROUP BY id
), links AS (
    SELECT part.id, part.parent
    FROM stays part JOIN stays whole ON whole.id = part.parent AND whole.patient = part.patient
    WHERE coalesce(part.start, part."end") IS NULL OR (
        (part.is_inpatient AND whole.is_outpatient) IS NOT true
        AND (part."end"[:10] < whole.start[:10]) IS NOT true
        AND CASE WHEN whole."end" IS NULL THEN whole.start IS NOT NULL AND whole.is_over IS NOT true
            ELSE fhir_is_by(coalesce(part."end", if(part.is_over, part.start, NULL)), whole."end") END)
), wholes AS (
    SELECT id, parent AS whole FROM links WHERE parent NOT IN (SELECT id FROM links)
    UNION ALL
    SELECT links.id, wholes.whole FROM links JOIN wholes ON links.parent = wholes.id
)
SELECT id AS part_id, whole AS whole_id FROM wholes;

CREATE MACRO fhir_whole_encounter(encounter_id) AS coalesce(
    (SELECT whole_id FROM fhir_wholes WHERE part_id = encounter_id), encounter_id);

-- The resources of one type that encounters name under `diagnosis`.
CREATE MACRO fhir_diagnoses(kind) AS TABLE
SELECT fhir_id(json_object('reference', unnest(resource->>'$.diagnosis..reference')), kind) AS id,
    patient, id AS encounter, start
FROM fhir_encounters();

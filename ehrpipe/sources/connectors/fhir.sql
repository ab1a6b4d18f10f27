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

-- Servers list a concept's codings in any order, so the choice must not depend on it: a standard
-- system comes before a local one, and then the alphabet decides. Free text is never a code.
CREATE MACRO fhir_coding(concept) AS coalesce(
    list_sort([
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
    ])[1],
    {'rank': 99, 'system': NULL, 'code': if(concept IS NULL, NULL, 'uncoded'), 'display': NULL});

-- Each encounter, with the outermost one of the same patient that it is part of.
CREATE VIEW fhir_wholes AS
WITH RECURSIVE links AS (
    SELECT resource->>'id' AS id,
        min(fhir_id(resource->'partOf', 'Encounter')) AS parent,
        min(fhir_id(resource->'subject', 'Patient')) AS patient
    FROM Encounter
    WHERE coalesce(resource->>'status', '') NOT IN ('planned', 'cancelled', 'entered-in-error')
    GROUP BY id
), wholes AS (
    SELECT part.id, part.id AS whole, part.patient
    FROM links part ANTI JOIN links ON links.id = part.parent AND links.patient = part.patient
    UNION ALL
    SELECT links.id, wholes.whole, links.patient
    FROM links JOIN wholes ON links.parent = wholes.id AND links.patient = wholes.patient
)
SELECT id AS part_id, whole AS whole_id FROM wholes WHERE id != whole;

CREATE MACRO fhir_whole_encounter(encounter_id) AS coalesce(
    (SELECT whole_id FROM fhir_wholes WHERE part_id = encounter_id), encounter_id);

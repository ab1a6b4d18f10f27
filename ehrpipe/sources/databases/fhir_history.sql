-- The lines that another line of the export changes, as they now stand. None is dropped, so each is
-- still counted: an older version repeats the newest, and what was deleted was entered in error.
WITH RECURSIVE lines AS NOT MATERIALIZED (
    SELECT * REPLACE (resource::JSON AS resource) FROM export
), repeats AS (
    SELECT number, file, type, id, is_deletion,
        TRY_CAST(resource->>'$.meta.lastUpdated' AS TIMESTAMPTZ) AS updated,
        TRY_CAST(resource->>'$.meta.versionId' AS HUGEINT) AS version,
        -- With no `meta`, only a status can show which file has the later version.
        CASE WHEN (resource->>'status') IN ('entered-in-error', 'cancelled') THEN 3
            WHEN list_has_any(resource->>'$.verificationStatus.coding[*].code',
                ['entered-in-error', 'refuted']) THEN 3
            WHEN (resource->>'status') IN ('amended', 'corrected') THEN 2
            WHEN (resource->>'status') IN ('preliminary', 'in-progress') THEN 0
            ELSE 1 END AS progress
    FROM lines
    SEMI JOIN (SELECT type, id FROM export GROUP BY ALL HAVING count(*) > 1) USING (type, id)
), versions AS (
    SELECT *, min(progress) OVER (PARTITION BY type, id, file) AS progress_of_file,
        bool_and(updated IS NOT NULL) OVER (PARTITION BY type, id) AS all_dated
    FROM repeats WHERE NOT is_deletion
), ranked AS (
    SELECT *, 1 = rank() OVER (PARTITION BY type, id ORDER BY
        if(all_dated, updated, NULL) DESC, version DESC, updated DESC, progress_of_file DESC
    ) AS is_newest
    FROM versions
), deletions AS (
    SELECT type, id, max(coalesce(updated, 'infinity')) AS deleted
    FROM repeats WHERE is_deletion GROUP BY ALL
), newest AS (
    SELECT type, id, min(number) AS number,
        max(deleted) >= coalesce(max(updated), '-infinity') AS is_deleted
    FROM ranked LEFT JOIN deletions USING (type, id) WHERE is_newest GROUP BY ALL
), replaced AS (
    SELECT ranked.number, lines.file, lines.type, lines.id,
        CASE WHEN is_deleted THEN json_merge_patch('{}', json_object(
            'id', lines.id, 'status', 'entered-in-error',
            'verificationStatus', {'coding': [{'code': 'entered-in-error'}]},
            'subject', resource->'subject', 'patient', resource->'patient',
            'link', resource->'link', 'diagnosis', resource->'diagnosis'))
        ELSE resource END AS resource
    FROM ranked JOIN newest USING (type, id) JOIN lines ON lines.number = newest.number
    WHERE is_deleted OR NOT is_newest
), present AS NOT MATERIALIZED (
    SELECT number, file, type, id, resource, false AS is_replaced
    FROM lines ANTI JOIN replaced USING (number) WHERE NOT is_deletion
    UNION ALL
    SELECT *, true FROM replaced
), patients AS MATERIALIZED (
    FROM present WHERE type = 'patient'
), links AS (
    SELECT id, link->>'type' AS kind, fhir_id(link->'other', 'Patient') AS other
    FROM (SELECT id, unnest(resource->'$.link[*]') AS link FROM patients)
    WHERE other != id AND other NOT LIKE '%/%'
), merges AS (
    SELECT id AS retired, other AS successor FROM links WHERE kind = 'replaced-by'
    UNION
    SELECT other, id FROM links WHERE kind = 'replaces'
), chains AS (
    FROM merges
    UNION
    SELECT chains.retired, merges.successor
    FROM chains JOIN merges ON merges.retired = chains.successor
), survivors AS (
    -- The end of the chain or, where records replace each other, the least ID.
    SELECT retired,
        first(successor ORDER BY successor IN (SELECT retired FROM merges), successor) AS survivor
    FROM chains GROUP BY retired
), records AS (
    SELECT id, json_merge_patch('{}', max(resource), '{"deceasedBoolean": null}') AS record
    FROM patients WHERE id IN (SELECT survivor FROM survivors) GROUP BY id
), owned AS NOT MATERIALIZED (
    SELECT *, if(json_exists(resource, 'subject'), 'subject', 'patient') AS field,
        if(type = 'patient', id, fhir_id(resource->field, 'Patient')) AS owner
    FROM present
)
SELECT number, file, type, CASE
    WHEN survivor IS NULL THEN resource
    -- A retired record only fills the gaps of its survivor's, as with a death.
    WHEN type = 'patient'
        THEN json_merge_patch(resource, coalesce(record, json_object('id', survivor)))
    ELSE json_merge_patch(resource, json_object(field, {'reference': 'Patient/' || survivor}))
    END AS resource
FROM owned LEFT JOIN survivors ON retired = owner LEFT JOIN records ON records.id = survivor
WHERE is_replaced OR survivor IS NOT NULL
UNION ALL
SELECT number, file, type, NULL FROM export WHERE is_deletion

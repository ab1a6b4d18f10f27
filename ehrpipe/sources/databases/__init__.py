"""Tables that are read through SQL: databases, queries, frames and FHIR exports."""

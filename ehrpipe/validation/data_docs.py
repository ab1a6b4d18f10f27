"""Great Expectations' Data Docs, built from stored results that hold no cell value."""

import json
from collections.abc import Iterable
from pathlib import Path

from great_expectations.core import RunIdentifier
from great_expectations.core.expectation_validation_result import (
    ExpectationSuiteValidationResultSchema,
)
from great_expectations.data_context.types.resource_identifiers import (
    ExpectationSuiteIdentifier,
    ValidationResultIdentifier,
)

from ehrpipe.schemas.checkpoints import private_context


def build_data_docs(results: Iterable[Path], folder: Path) -> None:
    with private_context() as context:
        run = RunIdentifier(run_name="ehrpipe")
        for path in results:
            document = json.loads(path.read_bytes())
            name = document["suite_name"]
            document["meta"] |= {"run_id": run.to_json_dict(), "expectation_suite_name": name}
            key = ValidationResultIdentifier(ExpectationSuiteIdentifier(name), run, "all-rows")
            result = ExpectationSuiteValidationResultSchema().load(document)
            context.validation_results_store.set(key, result)
        backend = {"class_name": "TupleFilesystemStoreBackend", "base_directory": str(folder)}
        site = {
            "class_name": "SiteBuilder",
            "show_how_to_buttons": False,
            "store_backend": backend,
            "site_index_builder": {"class_name": "DefaultSiteIndexBuilder"},
        }
        context.add_data_docs_site("ehrpipe", site)  # type: ignore[arg-type]
        context.build_data_docs(["ehrpipe"])

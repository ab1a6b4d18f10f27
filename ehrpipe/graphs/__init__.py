"""The order of the stages, from raw tables to metrics. It does not know who runs them.

                                               .-> windows --.
    read -> ingest -> vocabulary -> tokens -> gate -> profile -> validate -> shards
               |--> labels -------------------^          '--> describe
               '--> rejects

    shards, labels -> train (BEHRT) ---------> blend -> freeze -> predict -> evaluate -> decisions
                 '--> fit (linear, boosted) ---^

    With a frozen model: labels -> unseen -> predict -> evaluate -> periods -> decisions
                          model, shards ------^   '-> recalibrate

Landmarks that are no visits' ends put `labels` before the vocabulary. So does a split by date,
which also puts `earlier` between the shards and all that learns from them.

A job depends on the entries that it is given. That is all that its key, and Prefect's graph, are
made from. Data stages are imported inside the functions, since a GPU image has no Polars.
"""

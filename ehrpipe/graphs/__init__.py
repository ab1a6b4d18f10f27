"""The order of the stages, from raw tables to metrics. It does not know who runs them.

    The data set:  read -> ingest -> check-rows -> ledger -> describe
                              |--> feeds
                              '--> vocabulary -> tokens -> gate -> token-totals

    A task:        ingest -> labels -> audit -> profile -> validate -> shards
                                gate ----^     (expect) ------^

    shards, labels -> train (BEHRT) ---------> blend -> freeze -> predict -> evaluate
                 '--> fit (linear, boosted) ---^

    With a frozen model: labels -> unseen -> predict -> evaluate
                          model, shards ------^   '-> recalibrate

`validate` takes the measures of all stages before it. The shards wait for its verdict, which is no
part of their key, so tasks share them as they share the tokens. A task's cohort table goes through
`cohort_table` to its labels, and `rejects` lists what that stage and `ingest` set aside.

Landmarks that need partial steps put `labels` before the tokens, and so give the task shards of its
own. A split by date puts `earlier` between the shards and all that learns from them.

With `splits.folds`, the stages from the labels to `predict` run again for each fold, and `evaluate`
judges their pooled risks. `tuning` and `comorbidity` give what models are compared by.

measuring.py has the order of the checks, which memory.py also runs with no store.

A job depends on the entries that it is given. That is all that its key, and Prefect's graph, are
made from. A GPU image has no Polars, so training imports neither dataset.py nor study.py.
"""

# Every check, by category. A check counts `failed` of `total`. It warns when that share is above
# `warn` and fails when it is above `fail`; 1 means never, and `fail` defaults to it. A config
# changes these under validation.thresholds, except for `fixed` checks, which are invariants.
# Where one subject is scored, a check with `alone: skip` is not applicable, since it is about a
# population, and one with `alone: warn` cannot fail. A `fail` between 0 and 0.5 then becomes
# 0.5, or 1 for a few faults: see `limits_of_one_subject`.
conformance:
  table_present: {title: The table is there, unit: tables, fail: 0,
    remedy: "The table is missing. Deliver it or, to do without a block of events, set source.events.NAME to null."}
  file_readable: {title: The table can be read, unit: tables, fixed: true,
    remedy: "Correct the file or the setting named here, then run again."}
  columns_present: {title: Mapped columns are there, unit: columns, fixed: true,
    remedy: "Export the column, or correct its name in the mapping."}
  malformed_row: {title: Rows have as many cells as the header, unit: rows,
    remedy: "Export again with quotes around cells that hold the separator or a quote."}
  unreadable_time: {title: Dates and times can be read, unit: rows,
    remedy: "Correct the cells, or give their spelling in source.time_format (`spreadsheet` for serial numbers). List placeholders in source.missing_values."}
  unreadable_values: {title: "Values are numbers, bounds or categories", unit: values, fail: 0.5,
    remedy: "These are broken numbers or prose, which give no value, or pairs such as 120/80 and words among a code's numbers, which count as categories. Check source.decimal, list placeholders in source.missing_values, and split pairs in a query."}
  damaged_id: {title: No ID or code was turned into scientific notation by a spreadsheet or a float, unit: rows,
    remedy: "The digits are lost. Export IDs and codes as text, without saving the file from a spreadsheet."}
  assumed_encoding: {title: Text is UTF-8 or in a stated encoding, unit: columns,
    remedy: "These columns were read as Windows-1252. Set source.encoding to cp1252 if that is right, or else to their encoding."}
  unclear_sex: {title: Each sex is understood, unit: rows, alone: warn, fail: 0.05,
    remedy: "These subjects count as of unknown sex, and the others may be misread. State the coding: source.subjects.sex: {column: NAME, female: [...], male: [...]}."}
  contradicted_times: {title: A datetime agrees with the date beside it, unit: rows,
    remedy: "The date was used or, for an event, the later of the two. Correct the export, or set source.time_zone if the datetimes are in UTC."}
  filter_near_misses: {title: No code differs from one in `where` by its letter case alone, unit: cells, fail: 0,
    remedy: "In a column of codes, `where` tells upper from lower case. List each spelling or, if they are different codes, set validation.thresholds.filter_near_misses.fail to 1."}
  conflicting_rows: {title: Rows with one key agree, unit: rows,
    remedy: "Decide at the source which row is right, and deliver only that one."}
  duplicate: {title: Keys are unique, unit: rows,
    remedy: "Repeats were merged. Check whether the export ran twice or joined too widely."}
  shared_visit_ids: {title: A visit ID belongs to one subject, unit: visit IDs, alone: skip,
    remedy: "Harmless if visits are numbered per subject. Otherwise correct the IDs."}
  unknown_subject: {title: Rows name a known subject, unit: rows,
    remedy: "Export all tables for the same subjects, with IDs spelled alike (007 is not 7)."}
  unknown_visit: {title: Rows without a time name a known visit, unit: rows,
    remedy: "Export the missing visits, or map a time for these events."}
  dangling_links: {title: Rows with a time name a known visit, unit: rows,
    remedy: "These rows were placed by their own time. Export the missing visits if they exist."}
  other_subjects_visit: {title: Rows name a visit of their own subject, unit: rows, alone: skip,
    remedy: "Correct the link at the source. Merged or reused IDs are the usual cause."}
completeness:
  table_has_rows: {title: The table has rows, unit: tables, alone: skip, fail: 0,
    remedy: "The table is empty. Export it again."}
  unread_parts: {title: No file that is named like a part of the table was left unread, unit: files,
    remedy: "These files are empty, or `file` does not take them in. Add them to `file`, or move them out of the data."}
  faulty_rows: {title: Faulty rows stay within the limit, unit: rows, warn: 1,
    remedy: "Correct the rows listed in faulty_rows.csv, or raise validation.max_faulty_share."}
  lost_deaths: {title: Recorded deaths are kept, unit: deaths,
    remedy: "Correct these subjects' rows (see faulty_rows.csv). A table of deaths that also lists the living needs a `where`. A placeholder for no death, such as 1900-01-01, belongs in source.missing_values."}
  ledger_balances: {title: Rows read equal rows kept plus rows set aside, unit: tables, fixed: true,
    remedy: &bug "This is a fault in ehrpipe and not in the data. Please report it with summary.json."}
  missing_id: {title: Subjects have an ID, unit: rows, remedy: "Fill in the ID, or leave the rows out."}
  missing_time: {title: Required dates are filled in, unit: rows, remedy: "Fill in the date at the source."}
  missing_code: {title: Events have a code, unit: rows,
    remedy: "Fill in the code, or filter such rows out with `where`."}
  unmapped: {title: Codes are mapped to a concept, unit: rows,
    remedy: "These rows give no token. Extend the source's concept mapping if they matter."}
  crosswalk_coverage: {title: The crosswalk knows each code, unit: rows,
    remedy: "Unlisted codes stay as they are. Add them to the crosswalk."}
  subject_set_aside: {title: Rows belong to a subject who was kept, unit: rows,
    remedy: "Correct the subject's birth or death, and these rows come back."}
  visit_set_aside: {title: Rows belong to a visit that was kept, unit: rows,
    remedy: "Correct the visit, and these rows come back."}
  open_visit: {title: Visits have ended, unit: rows, alone: skip, warn: 0.05,
    remedy: "An open visit's events reach only the landmarks inside it. Fill in the end of visits that are over."}
  unclosed_visits: {title: No open visit is followed by a finished one, unit: rows,
    remedy: "Fill in the end. Until then such a visit withholds its own events, and for a year those with no link (see open_visit)."}
  death_day_unknown: {title: Deaths are known to the day, unit: deaths,
    remedy: "A death known by month or year is put on its last day, or on the day follow-up ends in it. Short horizons are too hopeful for these subjects."}
  death_flag: {title: A death flag agrees with a date of death, unit: subjects,
    remedy: "A flagged visit ends in death, unless the subject came back. A flagged subject with no date is set aside. Correct the date or the flag."}
  subjects_without_visit: {title: Subjects have a visit, unit: subjects,
    remedy: "These subjects give no landmark. Check that all visits were exported."}
plausibility:
  ends_before_start: {title: Start comes before end, unit: rows,
    remedy: "Check for swapped columns, and for swapped day and month."}
  before_birth: {title: Nothing happens before birth, unit: rows,
    remedy: "Check for placeholder dates such as 1800-01-01, and for wrong birth dates."}
  after_death: {title: Nothing happens after death, unit: rows,
    remedy: "Check the date of death, and whether the mapped time is one of billing."}
  outside_visit: {title: Events lie within their visit, unit: rows,
    remedy: "A late event counts only from when it was known. Check the time column if many are late."}
  implausible_age: {title: Ages are plausible, unit: visits,
    remedy: "Check for placeholder birth dates. The limit is validation.max_age."}
  implausible_values: {title: Values are plausible, unit: values,
    remedy: "Check units and placeholders such as 9999, or state validation.value_ranges."}
  mixed_units: {title: A code has one unit, unit: codes,
    remedy: "Each unit is ranked on its own. Results in a unit that few subjects have carry no value: convert those at the source."}
cohort:
  outcome_found: {title: Some landmark has the outcome, unit: outcomes, fail: 0,
    remedy: "Check the task against the data, or choose another with --task."}
  outcome_has_hour: {title: An outcome with a horizon under a day has a time of day, unit: outcomes, fail: 0,
    remedy: "Most records of this outcome give only a date, so its risk within hours would be wrong. Map a column with the time, or give it `horizons_days` of whole days."}
  cohort_not_empty: {title: Some landmarks are eligible, unit: tasks, alone: warn, fail: 0,
    remedy: "The cohort is empty. Loosen the rule that removed the last landmarks, or check its spelling."}
  splits_not_empty: {title: A stated split leaves landmarks on both sides, unit: splits, fail: 0,
    remedy: "Check the spelling, or choose a date, site or attribute that leaves landmarks on both sides."}
  dates_not_shifted: {title: A split by date is made on real dates, unit: splits,
    remedy: "These dates were shifted for each subject, so the split is no test of a later period, and is reported as internal validation. Split by subject or by site."}
  excluded_codes_found: {title: The codes that exclude a subject occur in the data, unit: rules,
    remedy: "A set of eligibility.without_codes matches no code, so it leaves nobody out. Write codes as they are in the tokens."}
  excluded_inputs_found: {title: Each code that is hidden from the model occurs, unit: codes, fail: 0,
    remedy: "Write the entries of inputs.exclude as the tokens have them, after any roll-up, and end a prefix with *."}
  listed_codes_found: {title: Each code that the task lists occurs, unit: codes, alone: skip,
    remedy: "These match no row. That is harmless if the source never uses them."}
  code_near_misses: {title: No code in the data is just missed by one that the task lists, unit: codes, fail: 0,
    remedy: "Write each code as the data does, and list a category under `prefixes` or give its block `ancestors`. If they really are different codes, set validation.thresholds.code_near_misses.fail to 1."}
  limit_has_one_unit: {title: Results that are held against a limit have one unit, unit: limits, fail: 0,
    remedy: "State the limit's `unit`. To count another unit too, define an outcome for each and join them with `any`."}
  events_in_splits: {title: Each split holds an outcome, unit: splits, fail: 0,
    remedy: "A model needs outcomes to learn from, and its metrics need others. Use more subjects, a longer horizon or other splits."}
  listed_values_found: {title: Each listed site and kind of visit occurs, unit: values, fail: 0,
    remedy: "No row that was kept has these values. Correct their spelling, or remove them."}
  other_split_names: {title: "Supplied splits are named train, tuning or held_out", unit: subjects,
    remedy: "Subjects of any other split count as held_out. Rename the split if it is meant for training."}
  supplied_splits: {title: The supplied splits cover the subjects, unit: subjects,
    remedy: "These subjects were split by hash. List them if that is not meant."}
  follow_up_at_last_visit: {title: Survivors are followed past their last visit, unit: survivors, warn: 0.5, fail: 0.5,
    remedy: "This makes risks too high. Set source.follow_up_ends to the date on which outcomes stopped being recorded, or to end_of_data. If only a stay's outcomes are known, give the outcome `until: discharge`."}
  follow_up_after_last_record: {title: Follow-up does not end a fixed time after the last record, unit: survivors, warn: 0.2, fail: 0.2,
    remedy: "Survivors are censored for staying away, which makes risks too high. Set source.follow_up_ends to the date on which outcomes stopped being recorded, or to end_of_data."}
  stray_future_dates: {title: No stray date lies past the data's end, unit: deliveries,
    remedy: "Correct these dates, or state the end as a date in source.follow_up_ends."}
  deaths_after_follow_up: {title: Deaths lie within follow-up, unit: deaths, fail: 0.25,
    remedy: "If deaths were recorded for longer, say until when in source.follow_up_ends. Otherwise set source.deaths_after_follow_up to censor or count."}
  landmarks_without_follow_up: {title: Landmarks lie within follow-up, unit: landmarks, fail: 0.1,
    remedy: "They are censored at day 0. Check source.follow_up_ends."}
tensors:
  contract: {title: A stage's table has the agreed columns and types, unit: partitions, fixed: true, remedy: *bug}
  monotone_visit_ids: {title: Visit IDs count up from 0 without gaps, fixed: true, remedy: *bug}
  ids_in_range: {title: Code IDs and ages are in range, fixed: true, remedy: *bug}
  aligned_lengths: {title: The tensors have one length that fits the window, fixed: true, remedy: *bug}
  mask_sum: {title: The mask sums to the expected token count, fixed: true, remedy: *bug}
  mask_ones_then_zeros: {title: The mask is ones and then zeros, fixed: true, remedy: *bug}
  padding_values: {title: Padding holds the pad values, fixed: true, remedy: *bug}
  no_real_pad_id: {title: No real token has the pad ID, fixed: true, remedy: *bug}
  visit_zero_is_real: {title: Visit 0 counts as real, fixed: true, remedy: *bug}
  shard_digests: {title: Stored shards match their digests, unit: files,
    remedy: "`ehrpipe prepare` rebuilds damaged shards. Check the disk."}
  unknown_codes: {title: Codes are in the vocabulary, unit: tokens, warn: 0.05,
    remedy: "Many tokens are [UNK]. Check the coding system, or roll codes up with prefix_length."}
  codes_by_ancestor: {title: Codes are known as themselves, unit: tokens, warn: 0.1,
    remedy: "More codes than in training are known only by their ancestors. If the coding has changed, evaluate the model on the new records."}
  truncation: {title: Visits fit in half a window, unit: tokens, warn: 0.05,
    remedy: "Raise model.max_length, or map fewer tables."}
  padding: {title: Batches are mostly real tokens, unit: slots, alone: skip, warn: 0.5,
    remedy: "Only speed suffers. Few or very uneven records are the usual cause."}
leaks:
  token_after_landmark: {title: No token is known after its landmark, unit: tokens, fixed: true, remedy: *bug}
  subject_in_two_splits: {title: No subject is in two splits, unit: subjects, fixed: true, remedy: *bug}
  learnt_after_cut: {title: Training follow-up ends at the held-out date, unit: landmarks, fixed: true, remedy: *bug}
  vocabulary_from_train: {title: The vocabulary comes from train alone, unit: codes, fixed: true, remedy: *bug}
  at_risk_at_landmark: {title: Everyone is at risk at their landmark, unit: landmarks, fixed: true, remedy: *bug}
  changing_traits: {title: A trait has one value for a subject, unit: traits,
    remedy: "A trait counts as known from the start, so its rows were set aside where they differ. Map the block with a `time`, or deliver only the first value."}
  timing_known: {title: Diagnoses say whether they were made before discharge, unit: rows, fail: 0,
    remedy: "The table lacks the column that `known_at_discharge` tests, so a prediction during a stay could see its discharge diagnoses. Export it, or set the block's `time` to null. If its times are when rows were entered, set its `known_at_discharge` to null."}
  telling_code: {title: No single code gives the outcome away, unit: codes,
    remedy: "Find out when this code is really recorded. Filter it out with `where` if it follows the outcome."}
  telling_trait: {title: No single trait gives the outcome away, unit: traits,
    remedy: "A trait counts as known from the start. If this one is filled in later, give its block a `time` or remove it."}
  telling_history: {title: The length and start of history do not give the outcome away, unit: measures,
    remedy: "Check that the export kept the same span of history for those with and without the outcome."}
drift:
  rows_lost: {title: The table kept its volume, unit: rows, alone: skip, warn: 0.1, fail: 0.33,
    remedy: &drift "Check the export. If the change is real, run again with --accept-drift."}
  rows_gained: {title: The table did not leap in volume, unit: rows, alone: skip, warn: 0.33, remedy: *drift}
  code_frequencies: {title: Code frequencies are steady, unit: tokens, alone: skip, warn: 0.2, remedy: *drift}
  new_codes: {title: No common code is new, unit: codes, alone: skip, remedy: *drift}
  vanished_codes: {title: No common code has vanished, unit: codes, alone: skip, remedy: *drift}
  event_rate: {title: The outcome's rate is steady, unit: outcomes, alone: skip, warn: 0.25, fail: 0.5, remedy: *drift}
  training_table: {title: The model's table was delivered, unit: tables, fail: 0,
    remedy: &unlike "Check the export. To score it as it is, run again with --accept-drift."}
  training_volume: {title: The table is as full as in training, unit: rows, alone: warn, warn: 0.5, fail: 0.8,
    remedy: *unlike}
  training_codes: {title: The model knows the table's codes, unit: tokens, warn: 0.25, fail: 0.6,
    remedy: *unlike}
  training_units: {title: Units are those of the training data, unit: codes, fail: 0,
    remedy: *unlike}
  training_values: {title: Values lie where they did in training, unit: codes, alone: skip, fail: 0,
    remedy: *unlike}
  feed_running: {title: The table goes on to the end of the delivery, unit: tables, alone: skip, fail: 0,
    remedy: "Its feed has stopped, so recent visits lack its rows. Restore it, or run again with --accept-drift."}
  deaths_delivered: {title: Deaths are still delivered, unit: deliveries, alone: skip, fail: 0,
    remedy: "The worklist may hold the dead. Export the column or table of deaths, or run again with --accept-drift."}
  worklist_current: {title: The data reaches the worklist's day, unit: deliveries, alone: skip, fail: 0,
    remedy: "Refresh the delivery. To list an earlier day, give that day as --as-of and in the file's name."}
  worklist_strays: {title: No stray date lies past the worklist's time, unit: subjects, alone: skip,
    remedy: "These subjects have rows long after all others, which were not used. Correct the dates, or give --as-of."}
custom:
  expectation: {title: Your own expectation holds, unit: rows,
    remedy: "Correct the data, or the entry in validation.expectations."}

"""All that decides what leaves a site. No other module of `client_app` can pack a message.

A message that leaves is made by `gate.Gate.answer`, after `audit` has logged it, and is one of:
  an answer   a method's tensors, and those fields of a report that `disclosure` lists
  a refusal   one of the fixed codes to which `errors` maps whatever went wrong
  a probe     which is empty
The first two carry the site's signature, and an answer may carry a receipt of the ledger's totals.

The owner's `site_file` bounds them: `policy` and `limits` admit the job and name the parts that
are scored, `account` holds it to the privacy budget, and `min_rows` keeps what leaves without
noise from resting on a few people.

In a masked job, `sealing` holds an answer's tensors and figures back, and `masking` lets them out
to a cohort that `cohort_rules` accepts.
"""

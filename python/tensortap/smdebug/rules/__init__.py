"""smdebug's rules, which are invoked step by step."""

from tensortap.smdebug.rules.req_tensors import RequiredTensors
from tensortap.smdebug.rules.rule import Rule
from tensortap.smdebug.rules.rule_invoker import invoke_rule

__all__ = ["RequiredTensors", "Rule", "invoke_rule"]

from conformance.rules import rule

rule("Add", gaps=["The spec does not say what an integer sum gives if it overflows its type. Such elements are open."])

"""An import-linter contract that it lacks. pyproject.toml names it."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    """A package imports only itself, the standard library and its listed optional modules."""

    package = fields.StringField()
    optional = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        inside = {self.package} | graph.find_descendants(self.package)
        allowed = inside | sys.stdlib_module_names | set(self.optional)
        strays = [
            f"{module} imports {imported}"
            for module in sorted(inside)
            for imported in sorted(graph.find_modules_directly_imported_by(module) - allowed)
        ]
        return ContractCheck(kept=not strays, metadata={"strays": strays})

    def render_broken_contract(self, check):
        for line in check.metadata["strays"]:
            output.print_error(line)

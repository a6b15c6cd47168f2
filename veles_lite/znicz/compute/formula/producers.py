"""Arrays as formulas of other arrays, which any kernel with a hole can compute instead of loading them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from veles_lite.memory import Array
from veles_lite.net.fusion import Fusing, Tally
from veles_lite.znicz.activation_functions import Activation
from veles_lite.znicz.compute.formula import terms
from veles_lite.znicz.compute.formula.kernels import Map, Shape, TallyingMap
from veles_lite.znicz.compute.formula.parsing import parse

#: A kernel takes each as an argument.
_MOST_INGREDIENTS = 32


class Ingredient(NamedTuple):
    """What a name of a recipe stands for: an Array, or a number that may change from step to step."""

    get: Callable[[], Any]
    #: With the axes of the result, and 1 where it is repeated. None for a number.
    shape: Shape | None = None
    has_batch: bool = False
    #: Where its values begin in the Array.
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A result of `shape`. It is zero in the rows that are spare for any of the units that are `clearing`."""

    term: terms.Term
    ingredients: Mapping[str, Ingredient]
    shape: Shape
    clearing: tuple[Any, ...] = ()

    @classmethod
    def of(cls, unit: Any, term: terms.Term | str, shape: Shape, **named: Ingredient | Recipe) -> Recipe:
        """`term` of the `named`. Equal names of one `unit` are one ingredient, in whatever recipe."""
        term = parse(term, list(named)) if isinstance(term, str) else term
        parts = {
            key: part if isinstance(part, Recipe) else cls(terms.name(own), {own: part}, shape)
            for key, part in named.items()
            for own in [f"{id(unit)}/{key}"]
        }
        return cls(term, {}, shape)._with(parts)

    @property
    def arrays(self) -> list[Array]:
        return [each.get() for each in self.ingredients.values() if each.has_batch]

    @property
    def passes(self) -> int:
        return sum(each.has_batch and each.shape == self.shape for each in self.ingredients.values())

    @property
    def samples(self) -> int:
        return min((unit.current_batch_size for unit in self.clearing), default=self.shape[0])

    def cleared_by(self, unit: Any) -> Recipe:
        return dataclasses.replace(self, clearing=(*self.clearing, unit))

    def times(self, other: Recipe) -> Recipe:
        return Recipe.of(self, "a * b", self.shape, a=self, b=other)

    def activated(self, activation: Activation) -> Recipe:
        return Recipe(_with_constants(activation.term, activation), {}, self.shape)._with({"x": self})

    def slope(self, activation: Activation, output: Recipe | None = None) -> Recipe:
        """That of `activation` at this argument, or, if it is fusable, where it has given `output`."""
        slope = Recipe(_with_constants(activation.slope_term, activation), {}, self.shape)
        return slope._with({"x": self, "y": output or self.activated(activation)})

    def can_inline(self, array: Array, recipe: Recipe) -> bool:
        shapes = {self.ingredients[key].shape for key in self._names_of(array)}
        count = len(self.ingredients) + len(recipe.ingredients)
        return shapes == {recipe.shape} == {self.shape} and count <= _MOST_INGREDIENTS

    def inlining(self, recipes: Mapping[Array, Recipe]) -> Recipe:
        return self._with({key: recipe for array, recipe in recipes.items() for key in self._names_of(array)})

    def _names_of(self, array: Array) -> list[str]:
        return [key for key, each in self.ingredients.items() if each.get() is array]

    def _with(self, parts: Mapping[str, Recipe]) -> Recipe:
        parts = {key: parts[key] for key in terms.names_in([self.term]) if key in parts}
        term = terms.substituted(self.term, {terms.name(key): part.term for key, part in parts.items()})
        known = ingredients_of([self, *parts.values()])
        clearing = dict.fromkeys(unit for each in (self, *parts.values()) for unit in each.clearing)
        return Recipe(term, {key: known[key] for key in terms.names_in([term])}, self.shape, tuple(clearing))


class Mapped(Fusing):
    """A unit that writes arrays place by place. Once it is fused, `_write_fused` stands in for that pass."""

    _fused_: tuple[Map, Mapping[str, Ingredient], list[Recipe], list[Array]] | None

    def _recipes(self) -> dict[Array, Recipe]:
        """Those of the layer alone, all of one shape."""
        raise NotImplementedError

    def producer_of(self, array: Array) -> Recipe | None:
        recipe = self._recipes().get(array)
        return recipe and recipe.inlining(self.fusion_.inlined if self.fusion_ else {})

    def can_inline(self, array: Array, recipe: Recipe) -> bool:
        own = [each for each in map(self.producer_of, self._recipes()) if each and each._names_of(array)]
        has_view = any(x.owner is array for each in self._recipes().values() for x in each.arrays)
        return bool(own) and not has_view and all(each.can_inline(array, recipe) for each in own)

    def overwritable_by(self, array: Array) -> list[Array]:
        if (recipe := self.producer_of(array)) is None:
            return []
        viewed = {x.owner for each in map(self.producer_of, self._recipes()) if each for x in each.arrays}
        return [x for x in recipe.arrays if x.shape == recipe.shape and x not in viewed]

    def can_tally(self: Any, array: Array, tally: Tally) -> bool:
        fills_vectors = array.ndim > 1 and array.shape[-1] % self.device.vector_width(array.dtype) == 0
        fits = {factor.shape for factor in tally.factors} == {array.shape} and list(self._recipes()) == [
            array
        ]
        return self.device.profile == "cpu" and fills_vectors and fits

    def follow_fusion(self: Any) -> None:
        targets = [array for array in self._recipes() if array not in self.fusion_.omitted]
        recipes, tally, self._fused_ = list(map(self.producer_of, targets)), self.fusion_.given, None
        if not targets:
            return
        if tally is not None:
            products = [recipes[0].times(factor) for factor in tally.factors]
            recipes = [products[0], *products]
        known = ingredients_of(recipes)
        shapes = {key: each.shape for key, each in known.items()}
        offsets = {key: each.offset for key, each in known.items() if each.offset}
        write = (TallyingMap if tally else Map)(
            self, [x.term for x in recipes], shapes, recipes[0].shape, offsets
        )
        if isinstance(write, TallyingMap):
            tally.parts, tally.part_rows = write.parts, write.part_rows
        self._fused_ = write, known, recipes, targets

    def _write_fused(self) -> None:
        if self._fused_ is not None:
            write, known, recipes, targets = self._fused_
            samples = min(recipe.samples for recipe in recipes)
            write({key: each.get() for key, each in known.items()}, *targets, samples=samples)


def attribute(unit: Any, name: str, shape: Shape | None = None, offset: int = 0) -> Ingredient:
    """A number, or an Array without a batch."""
    return Ingredient(functools.partial(getattr, unit, name), shape, False, offset)


def batch(unit: Any, name: str, shape: Shape | None = None) -> Ingredient:
    """The output of a layer, or errors."""
    return Ingredient(functools.partial(getattr, unit, name), shape or getattr(unit, name).shape, True)


def ingredients_of(recipes: Iterable[Recipe]) -> dict[str, Ingredient]:
    return {key: each for recipe in recipes for key, each in recipe.ingredients.items()}


def _with_constants(term: terms.Term, activation: Activation) -> terms.Term:
    return terms.substituted(term, {terms.name(k): terms.number(x) for k, x in activation.constants.items()})

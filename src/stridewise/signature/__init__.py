"""How a caller's arguments and results relate to a program's flat lists of tensors."""

# Released pickles refer to the trees and to `State` by this module's name.
from stridewise.signature.autograd import AutogradGuard, GradMode
from stridewise.signature.guards import IdenticalPairs, LayoutDependence, LayoutGuard, StorageView
from stridewise.signature.layouts import ArgumentLayout
from stridewise.signature.matching import Input, Signature
from stridewise.signature.state import Edit, State
from stridewise.signature.trees import Branch, Fixed, Item, Leaf, Size, Spelling, Tree, build_value

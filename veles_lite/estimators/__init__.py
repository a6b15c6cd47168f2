"""scikit-learn estimators that train a net. They need the ``sklearn`` extra."""

from veles_lite.support.extras import import_extra

import_extra("sklearn", "sklearn", "An estimator")

from veles_lite.estimators.tasks import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]

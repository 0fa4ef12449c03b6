"""scikit-learn objects over the core. They check input and report; they do no mathematics."""

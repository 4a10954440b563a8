"""Works out how a model writes its replies, by having its chat template write some whose parts are known."""

"""The job as a stock Flower app: FedAvg and the Trainer, with nothing of Fedloom."""

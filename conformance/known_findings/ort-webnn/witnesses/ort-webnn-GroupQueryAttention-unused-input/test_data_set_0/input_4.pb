
B	head_sinkJmA
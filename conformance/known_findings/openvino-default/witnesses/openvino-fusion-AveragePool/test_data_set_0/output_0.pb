ByJ
›vj¤mµ…ib

BxJ>h=
void probe();

int main() { probe(); }
